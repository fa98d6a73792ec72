"""Build the shader node graphs for a scene's materials and lighting."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import bpy
import numpy as np

from ...geometry.poses import FloatArray
from ..scene_spec import Color, Light, Material
from ..solids import compute_direction_grid

TEXTURE_COORDINATE_ATTRIBUTE = "place"  # the name of the mesh attribute in .blend files
_BLURRED_SKY_SHAPE = 16, 32  # (row count, column count)
_MAX_SPECULAR_ROUGHNESS = 0.4  # a static material is specular only below this roughness


def _convert_to_linear_rgba(color: Color) -> tuple[float, ...]:
    """Convert the hexadecimal sRGB `color` to linear RGBA."""
    return (*(((channel / 255 + 0.055) / 1.055) ** 2.4 for channel in bytes.fromhex(color)), 1)


class _ShaderGraph:
    """A builder that adds nodes to a Blender shader node tree."""

    def __init__(self, tree: Any) -> None:
        self.tree = tree

    def set_inputs(self, node: Any, inputs: dict[Any, Any]) -> Any:
        """Set the inputs of `node` from `inputs`, and return `node`.

        `inputs` maps an input's name or index to an output socket to link, or to a constant value.
        """
        for key, value in inputs.items():
            if isinstance(value, bpy.types.NodeSocket):
                self.tree.links.new(value, node.inputs[key])
            else:
                node.inputs[key].default_value = value
        return node

    def add_node(self, node_type: str, inputs: dict[Any, Any], **properties: Any) -> Any:
        """Add a node of `node_type` with `inputs` and `properties`, and return its output sockets."""
        node = self.tree.nodes.new(f"ShaderNode{node_type}")
        for key, value in properties.items():
            setattr(node, key, value)
        return self.set_inputs(node, inputs).outputs

    def add_color_ramp(
        self, input_socket: Any, stops: Sequence[tuple[float, Any]], interpolation: str = "LINEAR"
    ) -> Any:
        """Add a color ramp node that reads `input_socket`, and return its color socket.

        Each of `stops` is a (position, RGBA color) pair.
        """
        color_socket = self.add_node("ValToRGB", {0: input_socket})[0]
        ramp = color_socket.node.color_ramp
        ramp.interpolation = interpolation
        ramp.elements.remove(ramp.elements[1])
        for i, (position, rgba) in enumerate(stops):
            element = ramp.elements.new(position) if i else ramp.elements[0]
            element.position, element.color = position, rgba
        return color_socket

    def multiply_vectors(self, a: Any, b: Any) -> Any:
        """Add a node for the elementwise product of `a` and `b`, and return its output socket."""
        return self.add_node("VectorMath", {0: a, 1: b}, operation="MULTIPLY")[0]


class _TextureGraph(_ShaderGraph):
    """A builder of procedural textures, in coordinates where one feature has the size 1.

    Each value of `Texture` has a method `build_<value>_texture`, which returns a color socket.
    """

    def __init__(self, tree: Any, material: Material) -> None:
        super().__init__(tree)
        self.colors = [_convert_to_linear_rgba(color) for color in material.colours]
        coordinates = self.add_node("Attribute", {}, attribute_name=TEXTURE_COORDINATE_ATTRIBUTE)[
            "Vector"
        ]
        inputs = {0: coordinates, 1: (1 / material.feature_m,) * 3, 2: material.offset}
        self.coordinates = self.add_node("VectorMath", inputs, operation="MULTIPLY_ADD")[0]

    def _add_noise(self, scale: Any, detail: float = 1, distortion: float = 0) -> Any:
        """Add a noise texture, and return its value socket. `scale` is a scalar or one per axis."""
        coordinates = self.multiply_vectors(self.coordinates, (np.ones(3) * scale).tolist())
        inputs = {"Vector": coordinates, "Scale": 1, "Detail": detail, "Distortion": distortion}
        return self.add_node("TexNoise", inputs)[0]

    def _add_voronoi(self, scale: float = 1, **properties: str) -> Any:
        """Add a Voronoi texture of `scale` with node `properties`, and return its output sockets."""
        return self.add_node(
            "TexVoronoi", {"Vector": self.coordinates, "Scale": scale}, **properties
        )

    def _darken_color(
        self, color: Any, input_socket: Any, stops: Sequence[tuple[float, float]]
    ) -> Any:
        """Multiply `color` by a ramp of `input_socket`, whose `stops` are (position, brightness)."""
        return self.multiply_vectors(
            color,
            self.add_color_ramp(
                input_socket, [(position, (*[brightness] * 3, 1)) for position, brightness in stops]
            ),
        )

    def _modulate_color_with_noise(self, color: Any, scale: Any, min_brightness: float) -> Any:
        """Multiply `color` by a noise texture with values from `min_brightness` to 1.

        `scale` is the spatial frequency of the noise: a scalar, or one value per axis.
        """
        return self._darken_color(
            color, self._add_noise(scale), stops=[(0.3, min_brightness), (0.6, 1)]
        )

    def _select_color(self, input_socket: Any) -> Any:
        """Map equal intervals of `input_socket` in [0, 1] to the material's colors."""
        color_count = len(self.colors)
        return self.add_color_ramp(
            input_socket,
            [(i / color_count, color) for i, color in enumerate(self.colors)],
            interpolation="CONSTANT",
        )

    def _interpolate_colors(self, input_socket: Any, stops: Sequence[tuple[float, int]]) -> Any:
        """Map `input_socket` through a ramp whose `stops` are (position, color index)."""
        return self.add_color_ramp(
            input_socket, [(position, self.colors[color_index]) for position, color_index in stops]
        )

    def _add_stone_pattern(self, joint_width: float = 0, voronoi_dimensions: str = "3D") -> Any:
        """Add Voronoi cells in the material's colors, with dark joints if `joint_width` > 0."""
        cell_value = self.add_node(
            "SeparateXYZ", {0: self._add_voronoi(voronoi_dimensions=voronoi_dimensions)["Color"]}
        )[0]
        color = self._select_color(cell_value)
        if joint_width:
            edge_distance = self._add_voronoi(
                voronoi_dimensions=voronoi_dimensions, feature="DISTANCE_TO_EDGE"
            )[0]
            color = self._darken_color(color, edge_distance, stops=[(0.01, 0.3), (joint_width, 1)])
        return self._modulate_color_with_noise(color, scale=4, min_brightness=0.75)

    def _add_brick_pattern(
        self,
        coordinates: Any,
        brick_width: float,
        row_height: float,
        mortar_width: float,
        row_offset: float,
    ) -> Any:
        """Add a brick texture at `coordinates`, from two brick colors and a mortar color.

        The sizes are in feature units. `row_offset` shifts alternate rows by a fraction of a brick.
        """
        color_inputs = dict(zip(("Color1", "Color2", "Mortar"), self.colors, strict=True))
        size_inputs = {
            "Scale": 1,
            "Mortar Size": mortar_width,
            "Brick Width": brick_width,
            "Row Height": row_height,
        }
        return self.add_node(
            "TexBrick", {"Vector": coordinates} | color_inputs | size_inputs, offset=row_offset
        )["Color"]

    def build_plain_texture(self) -> Any:
        return self._modulate_color_with_noise(self.colors[0][:3], scale=1, min_brightness=0.9)

    def build_striped_texture(self) -> Any:
        wave_inputs = {
            "Vector": self.coordinates,
            "Scale": 0.3,
            "Distortion": 3,
            "Detail": 0,
            "Detail Scale": 2.5,
        }
        return self._interpolate_colors(
            self.add_node("TexWave", wave_inputs, bands_direction="Z")[1],
            stops=[(0.75, 0), (0.85, 1)],
        )

    def build_spotted_texture(self) -> Any:
        return self._interpolate_colors(
            self._add_voronoi(scale=1.1)["Distance"], stops=[(0.34, 1), (0.38, 0)]
        )

    def build_marbled_texture(self) -> Any:
        return self._interpolate_colors(
            self._add_noise(scale=0.9, detail=1, distortion=1.2),
            stops=[(0.5, 0), (0.55, 1), (0.6, 1), (0.65, 0)],
        )

    def build_clouded_texture(self) -> Any:
        stops = zip(np.linspace(0.32, 0.68, len(self.colors)), self.colors, strict=True)
        return self._modulate_color_with_noise(
            self.add_color_ramp(self._add_noise(scale=1, detail=2), list(stops)),
            scale=16,
            min_brightness=0.8,
        )

    def build_terrazzo_texture(self) -> Any:
        return self._add_stone_pattern()

    def build_flagstone_texture(self) -> Any:
        return self._add_stone_pattern(joint_width=0.03, voronoi_dimensions="2D")

    def build_cobble_texture(self) -> Any:
        return self._add_stone_pattern(joint_width=0.09, voronoi_dimensions="2D")

    def build_wood_texture(self) -> Any:
        return self._interpolate_colors(
            self._add_noise(scale=(0.25, 3, 3), detail=2, distortion=0.8),
            stops=[(0.35, 0), (0.7, 1)],
        )

    def build_planks_texture(self) -> Any:
        return self._modulate_color_with_noise(
            self._add_brick_pattern(
                self.coordinates, brick_width=9, row_height=1, mortar_width=0.015, row_offset=0.37
            ),
            scale=(0.4, 7, 7),
            min_brightness=0.72,
        )

    def build_bricks_texture(self) -> Any:
        """Return the color socket of a brick pattern for a vertical wall."""
        x, y, z = self.add_node("SeparateXYZ", {0: self.coordinates})
        coordinates = self.add_node(
            "CombineXYZ", {0: self.add_node("Math", {0: x, 1: y})[0], 1: z}
        )[0]
        return self._modulate_color_with_noise(
            self._add_brick_pattern(
                coordinates, brick_width=1, row_height=0.34, mortar_width=0.02, row_offset=0.5
            ),
            scale=0.7,
            min_brightness=0.78,
        )

    def build_tiles_texture(self) -> Any:
        return self._add_brick_pattern(
            self.coordinates, brick_width=1, row_height=1, mortar_width=0.03, row_offset=0
        )

    def build_checked_texture(self) -> Any:
        """Return the color socket of a gingham pattern, which is darkest where two bands cross."""
        fractional_part = self.add_node("VectorMath", {0: self.coordinates}, operation="FRACTION")[
            0
        ]
        x, y, _ = self.add_node("SeparateXYZ", {0: fractional_part})
        band_masks = [
            self.add_node("Math", {0: coordinate, 1: 0.5}, operation="LESS_THAN")[0]
            for coordinate in (x, y)
        ]
        band_count = self.add_node("Math", dict(enumerate(band_masks)))[0]
        band_fraction = self.add_node("Math", {0: band_count, 1: 0.5}, operation="MULTIPLY")[0]
        return self._modulate_color_with_noise(
            self._interpolate_colors(band_fraction, stops=[(0, 1), (1, 0)]),
            scale=0.6,
            min_brightness=0.82,
        )

    def build_woven_texture(self) -> Any:
        """Return the color socket of a pattern of concentric diamonds."""
        manhattan_distance = self._add_voronoi(distance="MANHATTAN")["Distance"]
        ring_phase = self.add_node("Math", {0: manhattan_distance, 1: 1}, operation="FRACT")[0]
        return self._modulate_color_with_noise(
            self._select_color(ring_phase), scale=14, min_brightness=0.82
        )


def create_material(material: Material, is_moving: bool) -> Any:
    """Return a new Blender material for `material`.

    The material has specular reflection if it belongs to a moving object (`is_moving`), or if its
    roughness is below `_MAX_SPECULAR_ROUGHNESS`.
    """
    blender_material = bpy.data.materials.new(material.texture)
    graph = _TextureGraph(blender_material.node_tree, material)
    color_socket = getattr(graph, f"build_{material.texture}_texture")()
    bsdf_inputs = {
        "Base Color": color_socket,
        "Roughness": material.roughness,
        "Metallic": material.metallic,
    }
    bsdf_inputs["Specular IOR Level"] = (
        0.5 if is_moving or material.roughness < _MAX_SPECULAR_ROUGHNESS else 0
    )
    if material.glow:
        bsdf_inputs |= {"Emission Color": color_socket, "Emission Strength": material.glow}
        blender_material.cycles.emission_sampling = "NONE"
    graph.set_inputs(blender_material.node_tree.nodes["Principled BSDF"], bsdf_inputs)
    return blender_material


def _create_blurred_sky_image(sky_pixels: FloatArray) -> Any:
    """Return a Blender image of `sky_pixels` convolved with a squared-cosine kernel.

    `sky_pixels` is an equirectangular RGBA array. The blur removes small bright regions, which
    would cause noise because few rays hit them.
    """
    row_count, column_count = _BLURRED_SKY_SHAPE
    downsampled_pixels = (
        sky_pixels.reshape(row_count, len(sky_pixels) // row_count, column_count, -1, 4)
        .mean((1, 3))
        .reshape(-1, 4)
    )
    elevation_rad = np.pi * ((np.arange(row_count) + 0.5) / row_count - 0.5)
    unit_vectors = compute_direction_grid(
        2 * np.pi * np.arange(column_count) / column_count, elevation_rad
    ).reshape(-1, 3)
    blur_weights = np.maximum(unit_vectors @ unit_vectors.T, 0) ** 2 * np.repeat(
        np.cos(elevation_rad), column_count
    )
    blurred_pixels = blur_weights @ downsampled_pixels / blur_weights.sum(1, keepdims=True)
    image = bpy.data.images.new("soft sky", column_count, row_count, float_buffer=True)
    image.pixels.foreach_set(blurred_pixels.astype(np.float32).ravel())
    image.pack()
    return image


def add_lighting(scene: Any, light: Light) -> None:
    """Add the sky and the sun of `light` to `scene`.

    Camera rays sample the original HDRI, and other rays sample a blurred copy. The sky thus needs no
    light sampling, and all light samples go to the sun, which reduces noise.
    """
    hdri_directory = Path(bpy.utils.system_resource("DATAFILES", path="studiolights/world"))
    hdri_image = bpy.data.images.load(str(hdri_directory / f"{light.hdri}.exr"))
    flat_hdri_pixels = np.empty(len(hdri_image.pixels), np.float32)
    hdri_image.pixels.foreach_get(flat_hdri_pixels)
    sky_pixels = flat_hdri_pixels.reshape(hdri_image.size[1], hdri_image.size[0], 4).astype(
        np.float64
    )
    upper_row_mean_radiances = sky_pixels[len(sky_pixels) // 2 :, :, :3].mean((1, 2))
    elevation_rad = np.linspace(0, np.pi / 2, len(upper_row_mean_radiances))
    mean_radiance = np.average(
        upper_row_mean_radiances, weights=np.sin(elevation_rad) * np.cos(elevation_rad)
    )

    scene.world = bpy.data.worlds.new("world")
    scene.world.cycles.sampling_method = "NONE"
    graph = _ShaderGraph(scene.world.node_tree)
    mapping_inputs = {
        "Vector": graph.add_node("TexCoord", {})["Generated"],
        "Rotation": (0, 0, np.radians(light.rotation_deg)),
    }
    direction_socket = graph.add_node("Mapping", mapping_inputs)[0]
    background_strength = light.sky_strength / float(mean_radiance)

    def add_background(sky_image: Any) -> Any:
        color_socket = graph.add_node("TexEnvironment", {0: direction_socket}, image=sky_image)[0]
        return graph.add_node(
            "Background", {"Color": color_socket, "Strength": background_strength}
        )[0]

    is_camera_ray = graph.add_node("LightPath", {})["Is Camera Ray"]
    mix_outputs = graph.add_node(
        "MixShader",
        {
            0: is_camera_ray,
            1: add_background(_create_blurred_sky_image(sky_pixels)),
            2: add_background(hdri_image),
        },
    )
    graph.set_inputs(scene.world.node_tree.nodes["World Output"], {"Surface": mix_outputs[0]})

    sun = bpy.data.objects.new("sun", bpy.data.lights.new("sun", "SUN"))
    sun.data.energy = light.sun_strength
    sun.data.color = _convert_to_linear_rgba(light.sun_colour)[:3]
    sun.data.angle = np.radians(light.sun_width_deg)
    sun.rotation_euler = np.radians([90 - light.sun_elevation_deg, 0, light.sun_azimuth_deg + 90])
    scene.collection.objects.link(sun)
