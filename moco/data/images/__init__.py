"""Images: public sets, folders, and their augmentation."""
