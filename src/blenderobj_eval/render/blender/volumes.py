"""Remove fog and smoke from a render.

Cycles takes depth and instance ids from the first sample of each pixel. A volume scatters that
sample at random before it reaches a surface, so those layers need a render without volumes.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import bpy

from . import shader_nodes


def list_volume_outputs() -> list[Any]:
    """Return the output nodes with a volume shader, among the materials and worlds in use."""
    output_nodes = (
        node
        for data_block in (*bpy.data.materials, *bpy.data.worlds)
        if data_block.users
        for node in shader_nodes.list_output_nodes(data_block.node_tree)
        if node.inputs["Volume"].is_linked
    )
    return list(dict.fromkeys(output_nodes))  # materials can share a node group


@contextmanager
def disable_volumes() -> Iterator[None]:
    """Disable the volume shaders of the current scene within the context."""
    with ExitStack() as restore_stack:
        for node in list_volume_outputs():
            node_tree, volume_socket = node.id_data, node.inputs["Volume"]
            link = volume_socket.links[0]
            if link.is_muted:
                continue
            restore_stack.callback(node_tree.links.new, link.from_socket, volume_socket)
            node_tree.links.remove(link)
            # A material with neither a surface shader nor a volume shader is opaque.
            if node.type == "OUTPUT_MATERIAL" and not node.inputs["Surface"].is_linked:
                transparent_node = node_tree.nodes.new("ShaderNodeBsdfTransparent")
                restore_stack.callback(node_tree.nodes.remove, transparent_node)
                node_tree.links.new(transparent_node.outputs[0], node.inputs["Surface"])
        yield
