"""Run the repairs that a job file lists, on this machine or on a Dask cluster."""
