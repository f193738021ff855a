//! Reading the files inside a raw ext4 image, without mounting it.
