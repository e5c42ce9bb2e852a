"""Plans, their steps, the runner, the job journal and the runs."""
