mod containers;
mod disks;
mod lazy;
mod restarts;
mod unprivileged;
mod views;
