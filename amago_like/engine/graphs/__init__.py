"""Updates and acting steps that are recorded once, and then replayed without Python."""
