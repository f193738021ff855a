//! The kernel, the initramfs and the disk of a VM made from an image.
