"""How `MaskingClassifier` fits linear heads to fixed features."""
