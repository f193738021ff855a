mod containers;
mod disks;
mod kills;
mod lazy;
mod restarts;
mod unprivileged;
mod views;
