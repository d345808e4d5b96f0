"""The industrial U-Net, for defect segmentation."""
