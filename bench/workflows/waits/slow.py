import asyncio


async def wait(n: int) -> int:
    await asyncio.sleep(0.25)
    return n
