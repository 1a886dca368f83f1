// The 3-D view, on three.js. Its space is LPS millimetres, and it is drawn only when something has changed.

import { bytes, casePath, latest } from "./api.js";
import { el, fill } from "./dom.js";
import { loadPlanes, makePane } from "./planes.js";
import { hasResult, moveTo, on, state, voxelOf, worldOf } from "./state.js";
import { GLTFLoader, OrbitControls, THREE } from "./three.js";

const [pane, enlarge] = makePane("scene"), title = el("span.title");
export const canvas = el("canvas"), caption = el("span.caption");
const letters = Object.entries({ L: [1, 0, 0], R: [-1, 0, 0], P: [0, 1, 0], A: [0, -1, 0], S: [0, 0, 1], I: [0, 0, -1] })
  .map(([text, direction]) => [el("span", {}, text), new THREE.Vector3(...direction)]);
fill(pane, canvas, title, caption, letters.map(([label]) => label), enlarge);

export const scene = new THREE.Scene(), camera = new THREE.PerspectiveCamera(28, 1, 5, 20000);
camera.up.set(0, 0, 1);
export const controls = new OrbitControls(camera, canvas);
const anatomy = new THREE.Group(), lamp = new THREE.DirectionalLight(0xffffff, 2.2);
const cross = new THREE.Mesh(new THREE.SphereGeometry(1.6), new THREE.MeshBasicMaterial({ color: 0x5aa9ff, depthTest: false, transparent: true }));
scene.add(anatomy, cross, lamp, lamp.target, new THREE.AmbientLight(0xffffff, 1.1));

/** Whether the processor draws the scene, as on a machine without a graphics card. */
export const isSlow = (() => {
  const context = new OffscreenCanvas(1, 1).getContext("webgl2"), about = context?.getExtension("WEBGL_debug_renderer_info");
  return Boolean(about) && /swiftshader|llvmpipe|software/i.test(context.getParameter(about.UNMASKED_RENDERER_WEBGL));
})();

let renderer = null, isDue = false;
try {
  renderer = new THREE.WebGLRenderer({ canvas, antialias: !isSlow, alpha: true });
} catch {
  caption.textContent = "This browser has no WebGL, so there is no 3-D view.";
}

export function redraw() {
  if (isDue || !renderer) return;
  isDue = true;
  requestAnimationFrame(() => {
    isDue = false;
    lamp.position.copy(camera.position);
    lamp.target.position.copy(controls.target);
    renderer.render(scene, camera);
    for (const [label, direction] of letters) {
      const { x, y } = direction.clone().transformDirection(camera.matrixWorldInverse);
      label.hidden = Math.hypot(x, y) < 0.6;
      Object.assign(label.style, { left: `${49 + 45 * x}%`, top: `${47 - 43 * y}%` });
    }
  });
}

/** Replace what a group holds, and free its geometry. Freeing a material would have its shader compiled again. */
export function refill(group, ...objects) {
  group.traverse((old) => old.geometry?.dispose());
  group.clear();
  if (objects.length) group.add(...objects);
  redraw();
}

const materials = new Map();

export async function loadMeshes(path, strength = 1) {
  const loaded = await new GLTFLoader().parseAsync(await bytes(path), ""), meshes = [];
  loaded.scene.traverse((object) => object.isMesh && meshes.push(object));
  for (const mesh of meshes) {
    const { color, opacity } = mesh.material, isClear = opacity < 1;
    mesh.geometry.computeVertexNormals();
    const key = `${color.getHex()} ${opacity * strength}`, look = { color, opacity: opacity * strength, transparent: isClear, depthWrite: !isClear };
    mesh.material = materials.get(key) ?? materials.set(key, new THREE.MeshLambertMaterial(look)).get(key);
  }
  return meshes;
}

/** The nearest of some objects under the pointer. */
export function pick(event, objects) {
  const box = canvas.getBoundingClientRect(), ray = new THREE.Raycaster();
  ray.setFromCamera({ x: (2 * (event.clientX - box.left)) / box.width - 1, y: 1 - (2 * (event.clientY - box.top)) / box.height }, camera);
  return ray.intersectObjects(objects, false)[0];
}

/** Look at everything from the front, and a little from above. */
function frame() {
  const sphere = new THREE.Box3().setFromObject(anatomy).getBoundingSphere(new THREE.Sphere());
  if (!(sphere.radius > 0)) return;
  const distance = (0.8 * sphere.radius) / Math.tan((camera.fov * Math.PI) / 360) / Math.min(camera.aspect, 1);
  controls.target.copy(sphere.center);
  camera.position.copy(sphere.center).addScaledVector(new THREE.Vector3(0, -0.96, 0.28), distance);
  controls.update();
}

function showWanted() {
  const shown = anatomy.children.map((mesh) => mesh.visible).join();
  for (const mesh of anatomy.children) mesh.visible = !state.hidden.has(mesh.userData.structure);
  if (shown !== anatomy.children.map((mesh) => mesh.visible).join()) redraw();
}

let loaded = null;

/** The planes come first. The scene shows measured masks, so it waits for a save to be measured. */
const load = latest(async () => {
  await loadPlanes();
  const own = state.case;
  if (!hasResult() || !renderer || (loaded?.name === own.name && loaded.seal === own.seal)) return;
  const meshes = await loadMeshes(casePath(own.name, "/meshes"));
  if (state.case.name !== own.name) return;
  for (const mesh of meshes) mesh.userData.structure = own.structures[mesh.name - 1]?.name;
  refill(anatomy, ...meshes);
  if (!loaded) frame();
  cross.position.set(...worldOf(state.cursor));
  loaded = own;
  pane.ariaBusy = false;
  showWanted();
});

on("opened", () => {
  loaded = null;
  pane.ariaBusy = true;
  refill(anatomy);
});
on("case", load);
on("case draft", () => (title.textContent = state.case.draft?.steps.length ? "3-D, without the unsaved edits" : "3-D"));
on("masks", showWanted);
on("reset", frame);

let crossTimer;
on("cursor", () => {
  clearTimeout(crossTimer); // without a graphics card, drawing the scene would hold up the slices
  crossTimer = setTimeout(() => {
    if (hasResult()) cross.position.set(...worldOf(state.cursor));
    redraw();
  }, 250);
});
controls.addEventListener("change", redraw);
canvas.ondblclick = (event) => {
  const shown = anatomy.children.filter((mesh) => mesh.visible);
  const hit = pick(event, shown.filter((mesh) => !mesh.material.transparent)) ?? pick(event, shown);
  if (hit) moveTo(voxelOf(hit.point.toArray()));
};
new ResizeObserver(() => {
  renderer?.setPixelRatio(devicePixelRatio);
  renderer?.setSize(pane.clientWidth, pane.clientHeight, false);
  camera.aspect = pane.clientWidth / pane.clientHeight;
  camera.updateProjectionMatrix();
  redraw();
}).observe(pane);
if (state.case) load();
