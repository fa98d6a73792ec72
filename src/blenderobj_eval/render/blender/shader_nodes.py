"""Inspect the node trees of a user's materials and worlds."""

from collections.abc import Iterator
from typing import Any

# A surface with at least this alpha has a depth and an instance id. Below it, the surface changes
# an 8-bit color by less than half a level.
MIN_SURFACE_ALPHA = 0.002
_OUTPUT_NODE_TYPES = "OUTPUT_MATERIAL", "OUTPUT_WORLD"


def iter_nodes(node_tree: Any) -> Iterator[Any]:
    """Yield the nodes of `node_tree` and of its node groups. `node_tree` may be None."""
    for node in node_tree.nodes if node_tree else ():
        yield node
        if node.type == "GROUP":
            yield from iter_nodes(node.node_tree)


def list_output_nodes(node_tree: Any) -> list[Any]:
    """Return the material and world output nodes of `node_tree`."""
    return [node for node in iter_nodes(node_tree) if node.type in _OUTPUT_NODE_TYPES]


def may_be_transparent(material: Any) -> bool:
    """Return whether the alpha of `material` can be below `MIN_SURFACE_ALPHA` at some point."""
    for node in iter_nodes(material.node_tree):
        if node.type == "BSDF_TRANSPARENT":
            return True
        if node.type == "OUTPUT_MATERIAL" and not node.inputs["Surface"].is_linked:
            return True
        if node.type == "BSDF_PRINCIPLED":
            alpha_socket = node.inputs["Alpha"]
            if alpha_socket.is_linked or alpha_socket.default_value <= MIN_SURFACE_ALPHA:
                return True
    return False


def has_displacement(material: Any) -> bool:
    """Return whether `material` moves vertices, which Cycles does after Blender's evaluation."""
    return material.displacement_method != "BUMP" and any(
        node.inputs["Displacement"].is_linked for node in list_output_nodes(material.node_tree)
    )


def is_animated(material: Any) -> bool:
    """Return whether the node tree of `material`, or one of its groups, has keyframes or drivers."""
    animations = (node.id_data.animation_data for node in iter_nodes(material.node_tree))
    return any(animation and (animation.action or animation.drivers) for animation in animations)


def has_emission(node_tree: Any, min_radiance: float) -> bool:
    """Return whether strength × color of a shader in `node_tree` can exceed `min_radiance`."""
    for node in iter_nodes(node_tree):
        if node.type == "BSDF_PRINCIPLED":
            color, strength = node.inputs["Emission Color"], node.inputs["Emission Strength"]
        elif node.type in ("EMISSION", "BACKGROUND"):
            color, strength = node.inputs["Color"], node.inputs["Strength"]
        else:
            continue
        max_color = 1 if color.is_linked else max(color.default_value[:3])
        if max_color * (1 if strength.is_linked else strength.default_value) > min_radiance:
            return True
    return False
