mod containers;
mod disks;
mod kills;
mod layered;
mod lazy;
mod restarts;
mod unprivileged;
mod views;
