// A graph taller than the window opens on its wide base, with its heading kept in view.
window.addEventListener("load", function () {
    var root = document.documentElement;
    var heading = root.appendChild(document.createElementNS(root.namespaceURI, "g"));
    heading.innerHTML = '<rect width="100%" height="56" fill="rgb(250,250,250)"/>';
    ["title", "subtitle", "unzoom", "search"].forEach(function (id) {
        heading.appendChild(document.getElementById(id));
    });
    window.addEventListener("scroll", function () {
        heading.setAttribute("transform", "translate(0 " + window.scrollY + ")");
    });
    window.scrollTo(0, root.height.baseVal.value);
});
