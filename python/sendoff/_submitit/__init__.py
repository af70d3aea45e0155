"""submitit's interface on sendoff's jobs: `submitit.AutoExecutor(folder, cluster="sendoff")`."""
