"""Scripts that find where something is on the workspace's page. The benchmark uses them too."""

PIXEL_OF = """async ([number, voxel]) => {
  const plane = (await import("./planes.js")).planes[number], box = plane.canvas.getBoundingClientRect();
  const { x, y } = plane.pixelOf(voxel ?? (await import("./state.js")).state.cursor);
  return [box.left + x, box.top + y];
}"""
"""Takes a plane's number and a voxel, or null for the cursor."""
CONTROL_POINT = """async () => {
  const { scene, camera, canvas } = await import("./scene.js"), box = canvas.getBoundingClientRect(), found = [];
  scene.traverse((own) => own.userData.i === 1 && own.userData.j === 1 && found.push(own.position.clone()));
  found[0].project(camera);
  return [box.left + (box.width * (1 + found[0].x)) / 2, box.top + (box.height * (1 - found[0].y)) / 2];
}"""
