"""Sources, the one image decoder, the pixel store, splits and batch augmentation."""
