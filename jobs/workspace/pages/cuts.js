// A resection surface in the 3-D view: its sheets, its control points, what it removes, and the cutting order.

import { camera, canvas, controls, loadMeshes, pick, redraw, refill, scene } from "./scene.js";
import { THREE } from "./three.js";

const SIDE = 41, POINT_MM = 2.6;
const [sheets, nets, points, regions, order] = Array.from({ length: 5 }, () => new THREE.Group());
scene.add(sheets, nets, points, regions, order);

const SHEET = new THREE.MeshLambertMaterial({ vertexColors: true, transparent: true, depthWrite: false, side: THREE.DoubleSide, forceSinglePass: true });
const STRAND = new THREE.LineBasicMaterial({ color: 0xffffff, transparent: true, opacity: 0.35 });
const BALL = new THREE.MeshLambertMaterial({ color: 0xffffff, depthTest: false, transparent: true });
const [CUT, SEALED, TOOL] = [[0xffffff, 8], [0x3dffc8, 11], [0xff3df0, 22]].map(([color, size]) => new THREE.PointsMaterial({ color, size, depthTest: false, transparent: true }));
const SCALE = ["#e5383b", "#ffd23f", "#3a86ff"].map((colour) => new THREE.Color(colour));
const weights = Array.from({ length: SIDE }, (_, n) => n / (SIDE - 1)).map((t) => [(1 - t) ** 3, 3 * t * (1 - t) ** 2, 3 * t * t * (1 - t), t ** 3]);
const FACES = Array.from({ length: SIDE * (SIDE - 1) }, (_, at) => at)
  .flatMap((at) => (at % SIDE < SIDE - 1 ? [at, at + SIDE, at + SIDE + 1, at, at + SIDE + 1, at + 1] : []));

const controlPoints = ({ bases, heights, normal }) =>
  bases.map((row, i) => row.map((base, j) => new THREE.Vector3(...base).addScaledVector(new THREE.Vector3(...normal), heights[i][j])));

/** In the liver a sheet is coloured by its distance to tumour. Outside, where nothing is cut, it is faint. */
function sheet(net, measured, farthest) {
  const positions = weights.flatMap((across) => weights.map((along) => {
    const sum = new THREE.Vector3();
    net.forEach((row, i) => row.forEach((point, j) => sum.addScaledVector(point, across[i] * along[j])));
    return sum;
  }));
  const colours = positions.flatMap((_, at) => {
    if (!measured?.in_liver[at]) return [0.7, 0.7, 0.7, 0.1];
    const share = (2 * measured.distances[at]) / farthest, part = Math.min(Math.floor(share), 1);
    return [...SCALE[part].clone().lerp(SCALE[part + 1], share - part).toArray(), 0.85];
  });
  const geometry = new THREE.BufferGeometry().setFromPoints(positions).setIndex(FACES);
  geometry.setAttribute("color", new THREE.Float32BufferAttribute(colours, 4)).computeVertexNormals();
  return new THREE.Mesh(geometry, SHEET);
}

/** Show some cuts, with the control points of the one numbered `held`. `measured` may be of a moment ago. */
export function showCuts(cuts, measured, held) {
  const all = cuts.map(controlPoints), net = all[held] ?? [];
  refill(sheets, ...all.map((own, n) => Object.assign(sheet(own, measured?.sheets[n], measured?.farthest_mm), { renderOrder: 1 })));
  const strands = [...net, ...net.map((_, j) => net.map((row) => row[j]))];
  refill(nets, ...strands.map((strand) =>
    new THREE.Line(new THREE.BufferGeometry().setFromPoints(strand), STRAND)));
  refill(points, ...net.flatMap((row, i) => row.map((place, j) => {
    const ball = new THREE.Mesh(new THREE.SphereGeometry(POINT_MM, 12, 8), BALL);
    ball.position.copy(place);
    return Object.assign(ball, { renderOrder: 3, userData: { i, j, normal: cuts[held].normal } });
  })));
}

let wantedRegions = null;

export async function showRegions(path) {
  if (wantedRegions === path) return;
  wantedRegions = path;
  const meshes = path ? await loadMeshes(path, 0.6) : [];
  if (wantedRegions === path) refill(regions, ...meshes);
}

/** The cells that these steps have cut, in white, or sealed, in green; and the tool at the last. */
export function showOrder(steps) {
  const placed = steps.filter((step) => step.l_mm !== null), at = (step) => new THREE.Vector3(step.l_mm, step.p_mm, step.s_mm);
  const dots = (some, material) => Object.assign(new THREE.Points(new THREE.BufferGeometry().setFromPoints(some.map(at)), material), { renderOrder: 2 });
  const doing = (action) => placed.filter((step) => step.action === action);
  refill(order, dots(doing("cut"), CUT), dots(doing("seal"), SEALED), dots(placed.slice(-1), TOOL));
}

const onScreen = (point) => {
  const { x, y } = point.clone().project(camera);
  return new THREE.Vector2((x * canvas.clientWidth) / 2, (-y * canvas.clientHeight) / 2);
};

/** `start` gets a control point's row and column, and returns what to call with the millimetres that it has risen. */
export function onDrag(start, end) {
  canvas.addEventListener("pointermove", (event) => event.buttons || (canvas.style.cursor = pick(event, points.children) ? "grab" : ""));
  canvas.parentNode.addEventListener("pointerdown", (down) => {
    const ball = down.target === canvas && down.button === 0 && pick(down, points.children)?.object;
    if (!ball) return;
    const { i, j, normal } = ball.userData, move = start(i, j, down.shiftKey), here = onScreen(ball.position);
    const pixels = (direction) => onScreen(ball.position.clone().add(direction)).sub(here);
    const upward = pixels(new THREE.Vector3().setFromMatrixColumn(camera.matrixWorld, 1)), rising = pixels(new THREE.Vector3(...normal));
    const along = rising.length() > 0.3 * upward.length() ? rising : upward; // seen from straight above, up is up
    const drag = (event) => move(along.dot(new THREE.Vector2(event.clientX - down.clientX, event.clientY - down.clientY)) / along.lengthSq());
    controls.enabled = false;
    canvas.setPointerCapture(down.pointerId);
    canvas.addEventListener("pointermove", drag);
    canvas.addEventListener("lostpointercapture", () => {
      canvas.removeEventListener("pointermove", drag);
      controls.enabled = true;
      end();
      redraw();
    }, { once: true });
  }, { capture: true });
}
