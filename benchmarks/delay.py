"""A loopback proxy that adds a round trip: python -m benchmarks.delay FROM TO MILLISECONDS"""

import asyncio
import sys


async def forward(reader, writer, seconds):
    loop = asyncio.get_running_loop()
    while data := await reader.read(65536):
        loop.call_later(seconds, writer.write, data)
    loop.call_later(seconds, writer.close)


async def main(port, upstream_port, round_trip_ms):
    async def connect(reader, writer):
        try:
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", upstream_port)
            seconds = round_trip_ms / 2000
            await asyncio.gather(
                forward(reader, far_writer, seconds), forward(far_reader, writer, seconds)
            )
        except OSError:
            writer.close()

    await (await asyncio.start_server(connect, "127.0.0.1", port)).serve_forever()


if __name__ == "__main__":
    asyncio.run(main(*map(int, sys.argv[1:])))
