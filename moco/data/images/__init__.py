"""From the bytes of an image to the pixels that views are cut from."""
