//! Submitting through a real sshd, from a client that has neither Slurm nor the job folder.

/// Starting sshd and hiding the folder take root.
mod admin {
    mod connection;
    mod jobs;
    mod login;
    mod pool;
}
