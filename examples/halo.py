"""The steady heat of a plate, by Jacobi iteration with a halo exchange: aiocoll run -n 4 examples/halo.py

The top edge is held at sin(πx), and the other edges at 0. Each rank has a strip of rows, and above and below
it a halo: a copy of its neighbour's nearest row. The comments on the right give each call in mpi4py.
"""

import argparse
import math

import numpy as np

import aiocoll


async def exchange_halos(ctx, u):
    up = ctx.rank - 1 if ctx.rank > 0 else aiocoll.NOBODY  # MPI.PROC_NULL
    down = ctx.rank + 1 if ctx.rank < ctx.size - 1 else aiocoll.NOBODY
    # Nothing comes from NOBODY, so the outermost halos keep the values of the plate's edges.
    await ctx.sendrecv(u[1], up, u[-1], down)  # comm.Sendrecv(u[1], up, recvbuf=u[-1], source=down)
    await ctx.sendrecv(u[-2], down, u[0], up)  # comm.Sendrecv(u[-2], down, recvbuf=u[0], source=up)


async def main(points, tolerance, max_steps, save):
    async with aiocoll.connect() as ctx:  # comm = MPI.COMM_WORLD
        if points < ctx.size:
            raise SystemExit(f"Each rank needs a row, so --points must be at least {ctx.size}.")
        rows = points // ctx.size + (ctx.rank < points % ctx.size)
        u = np.zeros((rows + 2, points + 2))
        if ctx.rank == 0:
            u[0] = np.sin(np.linspace(0, np.pi, points + 2))

        steps, residual = 0, math.inf
        while residual > tolerance and steps < max_steps:
            await exchange_halos(ctx, u)
            new = (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]) / 4
            squares = np.sum((new - u[1:-1, 1:-1]) ** 2)
            u[1:-1, 1:-1] = new
            # Every rank gets the same bits, so all leave the loop at the same step.
            residual = math.sqrt(await ctx.allreduce(squares))  # comm.allreduce(squares)
            steps += 1

        plate = await ctx.gatherv(u[1:-1, 1:-1], root=0)  # comm.Gatherv(strip, [plate, counts], root=0)
        if ctx.rank == 0:
            outcome = "converged" if residual <= tolerance else "has not converged"
            print(f"{outcome} after {steps} steps: residual {residual:.1e}, mean {plate.data.mean():.4f}")
            if save:
                np.save(save, plate.data)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--points", type=int, default=30, help="inner grid points along each side")
    parser.add_argument("--tolerance", type=float, default=1e-6, help="the residual at which to stop")
    parser.add_argument("--max-steps", type=int, default=100_000)
    parser.add_argument("--save", metavar="FILE.npy", help="where to write the temperatures")
    aiocoll.run(main(**vars(parser.parse_args())))
