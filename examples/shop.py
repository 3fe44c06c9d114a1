"""A slow program to try the sampler on: a shop, and its database in a second process.

Neither the shop's code nor its CPU time shows why it is slow. The profile does.
"""

import json
import multiprocessing
import time
from multiprocessing.connection import Connection

SECONDS = 3


def scan_all_rows(product: int) -> int:
    total = 0
    for row in range(400_000):
        if row % 1000 == product:
            total += row
    return total


def serve_queries(shop: Connection) -> None:
    while (product := shop.recv()) is not None:
        shop.send(scan_all_rows(product))


def look_up_price(database: Connection, product: int) -> int:
    database.send(product)
    return int(database.recv())


def render_page(price: int) -> str:
    return json.dumps([{"line": line, "price": price} for line in range(4000)])


def handle_request(database: Connection, product: int) -> str:
    return render_page(look_up_price(database, product))


def main() -> None:
    database, shop = multiprocessing.Pipe()
    multiprocessing.Process(target=serve_queries, args=(shop,)).start()
    requests, end = 0, time.monotonic() + SECONDS
    while time.monotonic() < end:
        handle_request(database, requests % 1000)
        requests += 1
    database.send(None)
    print(f"{requests} requests in {SECONDS} s")


if __name__ == "__main__":
    main()
