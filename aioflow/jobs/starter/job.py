"""Fits a line to noisy points by gradient descent. Replace it with your own work."""

import aioflow as af


async def main(samples: int = 10_000, steps: int = 200, lr: float = 0.1) -> dict[str, float]:
    random = af.random.Generator(0)
    x = random.normal((samples,))
    y = 3.0 * x - 2.0 + random.normal((samples,), std=0.1)
    slope, intercept = af.zeros((), dtype=x.dtype), af.zeros((), dtype=x.dtype)

    with af.progress(total=steps, label="fit") as bar:
        for _ in range(steps):
            # Each call returns at once; only `await` waits for a value.
            error = slope * x + intercept - y
            slope -= lr * 2 * af.mean(error * x)
            intercept -= lr * 2 * af.mean(error)
            bar.advance(loss=await af.mean(error * error))

    return {"slope": float(await slope), "intercept": float(await intercept)}
