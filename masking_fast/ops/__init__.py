"""From a public call's arguments to a job, and from the job through autograd to a back end."""
