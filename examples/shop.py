"""A slow program to try the sampler on: a shop, and its database in a second process.

Neither the shop's code nor its CPU time shows why it is slow. The profile does.
"""

import os
import socket
import time

SECONDS = 3


def scan_all_rows(product: int) -> int:
    total = 0
    for row in range(400_000):
        if row % 1000 == product:
            total += row
    return total


def serve_queries(shop: socket.socket) -> None:
    while query := shop.recv(100):
        shop.sendall(b"%d" % scan_all_rows(int(query)))


def look_up_price(database: socket.socket, product: int) -> int:
    database.sendall(b"%d" % product)
    return int(database.recv(100))


def render_page(price: int) -> str:
    page = ""
    for line in range(15_000):
        page += f"<li>{line}: {price}</li>"
    return page


def handle_request(database: socket.socket, product: int) -> str:
    return render_page(look_up_price(database, product))


def run_shop(database: socket.socket) -> None:
    requests, end = 0, time.monotonic() + SECONDS
    while time.monotonic() < end:
        handle_request(database, requests % 1000)
        requests += 1
    print(f"{requests} requests in {SECONDS} s")


if __name__ == "__main__":
    database, shop = socket.socketpair()
    if os.fork():
        shop.close()
        run_shop(database)
    else:
        database.close()
        serve_queries(shop)
