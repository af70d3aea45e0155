//! What only a real Slurm can show. Tests in modules named `admin` need the throwaway cluster.

mod preemption;
