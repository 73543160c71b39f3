"""Train a logic model on colonies in Slurm jobs, which this script submits from the login node.

The colonies start when the first job does, and are rebalanced as the others start. Only this process
reads the data. Jobs that reach their time limit are replaced. Run it again to resume.
"""

import argparse

import dmeta
import dmeta_logic

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", default=["example"], help="a network and its data, or a name")
    parser.add_argument("--jobs", type=int, default=4)
    parser.add_argument("--cpus", type=int, default=1, help="for each job")
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--queue")
    parser.add_argument("--interface", help="the fast network, such as ib0")
    options = parser.parse_args()

    problem = dmeta_logic.load(*options.files)
    with dmeta.slurm_cluster(
        options.jobs, options.cpus, interface=options.interface, queue=options.queue, walltime="01:00:00"
    ) as client:
        result = dmeta.minimize(
            problem, islands=options.jobs, client=client, max_seconds=options.seconds, checkpoint="run.npz"
        )
    result.to_netcdf("result.nc")
    print(f"Best score {result.f[0].item():.8f}, from {result.evaluations.sum().item():,} evaluations.")
