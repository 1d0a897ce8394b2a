"""Listens on loopback, and passes each connection on to the next of some servers."""

import argparse
import asyncio
import contextlib
import itertools


async def copy(source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
    with contextlib.closing(sink), contextlib.suppress(ConnectionError):
        while data := await source.read(1 << 16):
            sink.write(data)
            await sink.drain()


async def serve(port: int, addresses: list[str]) -> None:
    turns = itertools.cycle(addresses)

    async def forward(from_client: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
        host, _, server_port = next(turns).rpartition(":")
        with contextlib.closing(to_client):
            from_server, to_server = await asyncio.open_connection(host.strip("[]"), int(server_port))
            await asyncio.gather(copy(from_client, to_server), copy(from_server, to_client))

    server = await asyncio.start_server(forward, "127.0.0.1", port)
    await server.serve_forever()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("port", type=int)
    parser.add_argument("addresses", nargs="+", metavar="HOST:PORT")
    args = parser.parse_args()
    asyncio.run(serve(args.port, args.addresses))


if __name__ == "__main__":
    main()
