"""The licences of pretrained weights, as their publishers state them."""

from feddg.weights.hub import repository

_APACHE = ("microsoft/resnet-18", "facebook/dinov2-", "facebook/sam-vit-", "google/siglip-", "google/siglip2-")


def licence(name: str) -> str | None:
    """None where feddg does not know it."""
    model = repository(name)
    if model.startswith(_APACHE):
        return "apache-2.0"
    if not model.startswith("timm/"):
        return None
    import timm

    config = timm.get_pretrained_cfg(model.removeprefix("timm/"), allow_unregistered=True)
    return config.license if config else None
