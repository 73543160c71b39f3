"""Run islands and independent jobs on a Dask cluster. Importing this package does not import numba."""

from dmeta.cluster.tls_errors import clear_errors_on_close

# The client, the scheduler and the workers all import this package.
clear_errors_on_close()
