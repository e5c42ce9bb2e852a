"""Usage: delay_proxy.py ROUND_TRIP PORT... Prints a slower port that leads to each loopback port."""

import asyncio
import sys
from contextlib import suppress
from functools import partial


async def relay(delay, reader, writer):
    loop = asyncio.get_running_loop()
    with suppress(OSError):
        while data := await reader.read(1 << 16):
            loop.call_later(delay, lambda data=data: writer.is_closing() or writer.write(data))
    loop.call_later(delay, writer.close)


async def join(round_trip, port, reader, writer):
    await asyncio.sleep(round_trip)  # TCP's own handshake
    far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
    await asyncio.gather(relay(round_trip / 2, reader, far_writer), relay(round_trip / 2, far_reader, writer))


async def main(round_trip, ports):
    servers = [await asyncio.start_server(partial(join, round_trip, port), "127.0.0.1", 0) for port in ports]
    print(*(server.sockets[0].getsockname()[1] for server in servers), flush=True)
    await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(main(float(sys.argv[1]), map(int, sys.argv[2:])))
