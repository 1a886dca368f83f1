// The three linked planes, in radiological orientation: the patient's right is on the left.

import { array, casePath, latest } from "./api.js";
import { $, el, fill, rgb, shown } from "./dom.js";
import { hasResult, moveTo, on, state, tell, worldOf } from "./state.js";

const [ACTIVE, TO_ADD, TO_ERASE, RESECTED] = [15, 14, 13, 12].map((bit) => 1 << bit), NUMBER = RESECTED - 1;
const FLAGS = [[RESECTED, [235, 50, 50], 0.16], [TO_ERASE, [255, 90, 90], 0.45], [TO_ADD, [61, 255, 200], 0.3]];
const IN_MEMORY = { willReadFrequently: true }; // outlines are drawn sooner there than by a graphics card
const WINDOWS = { Liver: [80, 240], "Soft tissue": [50, 400], Lung: [-600, 1500], Bone: [400, 1800], Brain: [40, 80] };

/** What the pointer does with each tool other than "look": `press`, and optionally `drag`, `release` and `draw`. */
export const tools = {};
export let hovered = null;

export function makePane(id) {
  const pane = $(id), enlarge = () => pane.classList.toggle("enlarged");
  pane.onpointerenter = () => (hovered = { ...planes.find((own) => own.pane === pane)?.keys, enlarge });
  return [pane, el("button.small", { onclick: enlarge, title: "Enlarge (F)", ariaLabel: `Enlarge ${id}` }, "⤢")];
}

class Plane {
  /** `axis` is constant in the plane. `down` and `across` are the axes of its rows and columns. */
  constructor(id, axis, down, across, letters) {
    const [pane, button] = makePane(id);
    Object.assign(this, { pane, axis, down, across, name: id[0].toUpperCase() + id.slice(1), zoom: 1, pan: [0, 0], loaded: null });
    this.canvas = el("canvas");
    this.title = el("span.title");
    this.slider = el("input", { type: "range", ariaLabel: `${this.name} slice`, oninput: () => this.goTo(+this.slider.value) });
    fill(pane, this.canvas, this.title, ["west", "east", "north", "south"].map((side, n) => el(`span.${side}`, {}, letters[n])), this.slider, button);
    this.keys = { scroll: (by) => this.goTo(state.cursor[axis] + by) };
    this.load = latest(() => this.fetch());
    this.listen();
    new ResizeObserver(() => this.draw()).observe(pane);
  }

  goTo(index) {
    moveTo(state.cursor.with(this.axis, index));
  }

  /** The scan and the masks of a slice, which are shown together or not at all. */
  slice(index) {
    const own = state.case, old = this.loaded;
    const imageKey = [own.name, own.seal, index, state.channel].join("/"), masksKey = [imageKey, revision].join("/");
    if (old?.masksKey === masksKey) return old;
    if (this.asked?.masksKey === masksKey) return this.asked.answer;
    const numbers = (wanted) => own.structures.flatMap((structure, n) => (wanted(structure.name) ? [n + 1] : []));
    const query = { hidden: numbers((name) => state.hidden.has(name)), surface: state.surface };
    query.active = state.tool === "look" ? [] : numbers((name) => name === state.structure);
    const path = (kind) => casePath(own.name, `/${kind}/${this.axis}/${index}`), size = [own.shape[this.across], own.shape[this.down]];
    const answer = Promise.all([
      old?.imageKey === imageKey ? old.image : own.channels.length && array(path("image"), { channel: state.channel }),
      array(path("overlay"), query),
    ]).then(([image, masks]) => ({ imageKey, masksKey, index, image, masks, size, grey: image === old?.image ? old.grey : null, ...drawMasks(masks, size, own.structures) }));
    answer.catch(() => (this.asked = null));
    this.asked = { masksKey, answer };
    return answer;
  }

  /** While the user steps through slices, the next one is fetched ahead. */
  async fetch() {
    if (!hasResult()) return;
    const { name, shape } = state.case, old = this.loaded, loaded = await this.slice(state.cursor[this.axis]);
    if (state.case.name !== name || loaded === old) return;
    this.loaded = loaded;
    this.draw();
    const next = 2 * loaded.index - old?.index;
    if (Math.abs(next - loaded.index) === 1 && next >= 0 && next < shape[this.axis] && state.cursor[this.axis] === loaded.index) this.slice(next);
  }

  /** From a column and row, whose voxel centres are at .5, to the pane's pixels. */
  get matrix() {
    const { shape, spacing } = state.case, [dx, dy] = [spacing[this.across], spacing[this.down]];
    const [width, height] = [this.pane.clientWidth, this.pane.clientHeight];
    const scale = this.zoom * Math.min(width / (shape[this.across] * dx), height / (shape[this.down] * dy));
    return new DOMMatrix().translate(width / 2, height / 2).scale(scale * dx, scale * dy * (this.down === 0 ? -1 : 1))
      .translate(-shape[this.across] / 2 - this.pan[0], -shape[this.down] / 2 - this.pan[1]);
  }

  pixelOf(voxel) {
    return this.matrix.transformPoint({ x: voxel[this.across] + 0.5, y: voxel[this.down] + 0.5 });
  }

  placeOf(event) {
    const box = this.canvas.getBoundingClientRect();
    return this.matrix.inverse().transformPoint({ x: event.clientX - box.left, y: event.clientY - box.top });
  }

  /** The voxel under the pointer, in the slice that is on show. */
  voxelAt(event) {
    const { x, y } = this.placeOf(event), voxel = [];
    [voxel[this.axis], voxel[this.across], voxel[this.down]] = [this.loaded.index, x, y];
    return voxel.map((at, n) => Math.min(Math.max(Math.floor(at), 0), state.case.shape[n] - 1));
  }

  get pixelsPerMm() {
    return this.matrix.a / state.case.spacing[this.across];
  }

  draw() {
    const { canvas, loaded, pane } = this, ratio = devicePixelRatio;
    const [width, height] = [pane.clientWidth, pane.clientHeight].map((side) => Math.round(side * ratio));
    if (canvas.width !== width || canvas.height !== height) Object.assign(canvas, { width, height });
    const pen = canvas.getContext("2d", IN_MEMORY);
    pen.reset();
    if (!loaded || !hasResult()) return;
    const matrix = this.matrix;
    pen.setTransform(new DOMMatrix().scale(ratio).multiply(matrix));
    if (loaded.image) {
      if (loaded.grey?.window !== state.window) loaded.grey = drawGrey(loaded.image, loaded.size, state.window);
      pen.drawImage(loaded.grey.canvas, 0, 0);
    }
    pen.imageSmoothingEnabled = false;
    if (!state.areMasksOff) pen.drawImage(loaded.fills, 0, 0);
    pen.setTransform(ratio, 0, 0, ratio, 0, 0);
    for (const { path, colour, width } of state.areMasksOff ? [] : loaded.outlines) {
      const placed = new Path2D();
      placed.addPath(path, matrix);
      Object.assign(pen, { strokeStyle: colour, lineWidth: width }).stroke(placed);
    }
    this.drawMarks(pen);
    tools[state.tool]?.draw?.(this, pen);
    const count = state.case.shape[this.axis];
    this.title.textContent = `${this.name} ${loaded.index} / ${count - 1}`;
    Object.assign(this.slider, { max: count - 1, value: state.cursor[this.axis] });
    pane.ariaBusy = loaded.index !== state.cursor[this.axis] || !loaded.masksKey.endsWith(`/${revision}`);
  }

  drawMarks(pen) {
    const line = (colour, ...points) => {
      Object.assign(pen, { strokeStyle: colour, lineWidth: 1 }).beginPath();
      points.forEach(([x, y], n) => (n % 2 ? pen.lineTo(x, y) : pen.moveTo(x, y)));
      pen.stroke();
    };
    const { x, y } = this.pixelOf(state.cursor), far = 1e4, gap = 22;
    line("#5aa9ff80", [-far, y], [x - gap, y], [x + gap, y], [far, y], [x, -far], [x, y - gap], [x, y + gap], [x, far]);
    const isHere = (...voxels) => {
      const along = voxels.map((voxel) => Math.round(voxel[this.axis]));
      return Math.min(...along) <= this.loaded.index && this.loaded.index <= Math.max(...along);
    };
    for (const ends of state.marks.filter((own) => isHere(...own))) line("#fff", ...ends.map((end) => this.pixelOf(end)).map((p) => [p.x, p.y]));
    for (const { voxel, positive } of state.clicks.filter((click) => isHere(click.voxel))) {
      const at = this.pixelOf(voxel);
      Object.assign(pen, { fillStyle: positive ? "#3dffc8" : "#ff5a5a", strokeStyle: "#000" }).beginPath();
      pen.arc(at.x, at.y, 3.5, 0, 2 * Math.PI);
      pen.fill();
      pen.stroke();
    }
  }

  probe(voxel) {
    const { image, masks, size } = this.loaded, at = voxel[this.down] * size[0] + voxel[this.across];
    const value = image && `${shown(image[at], 1)}${state.case.channels[state.channel].is_hu ? " HU" : ""}`;
    const place = worldOf(voxel).map((mm, n) => `${["RL", "AP", "IS"][n][+(mm >= 0)]} ${shown(Math.abs(mm), 0)}`).join("  ");
    $("probe").textContent = [state.case.structures[(masks[at] & NUMBER) - 1]?.name, value, `${place} mm`].filter(Boolean).join("  ·  ");
  }

  /** What a drag that starts with this event does. */
  gesture(event) {
    if (event.button === 2) {
      return { drag: (_, moved) => {
        const [level, width] = state.window;
        setWindow(level + (moved.movementY * width) / 300, width * 1.005 ** moved.movementX);
      } };
    }
    if (event.button === 1 || event.ctrlKey || event.metaKey) {
      return { drag: (_, moved) => {
        this.pan = [this.pan[0] - moved.movementX / this.matrix.a, this.pan[1] - moved.movementY / this.matrix.d];
        this.draw();
      } };
    }
    const look = (_, pointed) => moveTo(this.voxelAt(pointed));
    return tools[state.tool] ?? { press: look, drag: look };
  }

  listen() {
    const { canvas } = this;
    let gesture = null, wheel = 0;
    canvas.oncontextmenu = (event) => event.preventDefault();
    canvas.onpointerdown = (event) => {
      if (!this.loaded) return;
      canvas.setPointerCapture(event.pointerId);
      document.activeElement.blur();
      (gesture = this.gesture(event)).press?.(this, event);
    };
    canvas.onpointermove = (event) => {
      if (!this.loaded) return;
      this.probe((this.pointer = this.voxelAt(event)));
      gesture?.drag?.(this, event);
      if (tools[state.tool]?.draw) this.draw();
    };
    canvas.onlostpointercapture = () => {
      gesture?.release?.(this);
      gesture = null;
    };
    canvas.onpointerleave = () => {
      this.pointer = null;
      this.draw();
    };
    canvas.addEventListener("wheel", (event) => {
      event.preventDefault();
      if (!this.loaded || gesture) return;
      if (event.ctrlKey) return this.zoomAt(event, Math.exp(-Math.sign(event.deltaY) * Math.min(Math.abs(event.deltaY) / 100, 0.2)));
      if (Math.abs((wheel += event.deltaY)) < 30 && !event.deltaMode) return; // a touchpad sends many small steps
      this.keys.scroll(-Math.sign(wheel));
      wheel = 0;
    }, { passive: false });
  }

  zoomAt(event, factor) {
    const before = this.placeOf(event);
    this.zoom = Math.min(Math.max(this.zoom * factor, 0.5), 40);
    const after = this.placeOf(event);
    this.pan = [this.pan[0] + before.x - after.x, this.pan[1] + before.y - after.y];
    this.draw();
  }
}

function toCanvas(pixels, [width, height]) {
  const canvas = new OffscreenCanvas(width, height);
  canvas.getContext("2d", IN_MEMORY).putImageData(new ImageData(new Uint8ClampedArray(pixels.buffer), width, height), 0, 0);
  return canvas;
}

function drawGrey(image, size, window) {
  const low = window[0] - window[1] / 2, scale = 255 / window[1], pixels = new Uint32Array(image.length);
  for (let at = 0; at < image.length; at++) pixels[at] = 0xff000000 | (0x010101 * (Math.min(Math.max((image[at] - low) * scale, 0), 255) | 0));
  return { window, canvas: toCanvas(pixels, size) };
}

/** A tint for every voxel, and outlines along the voxels' true edges. */
function drawMasks(masks, size, structures) {
  const [width, height] = size, pixels = new Uint32Array(masks.length), paths = new Map(), tints = new Map();
  const active = structures.find((own) => own.name === state.structure)?.colour;
  const tintOf = (value) => {
    const flag = FLAGS.findLast(([bit]) => value & bit), own = structures[(value & NUMBER) - 1], isOrgan = own?.name === "liver";
    const isFlagged = flag && (flag[0] !== RESECTED || isOrgan || !own);
    const [colour, alpha] = isFlagged ? flag.slice(1) : [own?.colour ?? [0, 0, 0], !own ? 0 : isOrgan ? 0.05 : 0.2];
    return tints.set(value, (alpha * 255) << 24 | colour[2] << 16 | colour[1] << 8 | colour[0]).get(value);
  };
  const edge = (a, b, x, y, dx, dy) => {
    const keys = [ACTIVE, TO_ADD, TO_ERASE, RESECTED].filter((bit) => (a ^ b) & bit);
    if ((a ^ b) & NUMBER) keys.push(Math.max(a & NUMBER, b & NUMBER));
    for (const key of keys) {
      const path = paths.get(key) ?? paths.set(key, new Path2D()).get(key);
      path.moveTo(x, y);
      path.lineTo(x + dx, y + dy);
    }
  };
  let last = 0, tint = 0;
  for (let y = 0, at = 0; y < height; y++) {
    for (let x = 0; x < width; x++, at++) {
      const value = masks[at];
      if (value !== last) [last, tint] = [value, tints.get(value) ?? tintOf(value)];
      pixels[at] = tint;
      if (x && value !== masks[at - 1]) edge(value, masks[at - 1], x, y, 0, 1);
      if (y && value !== masks[at - width]) edge(value, masks[at - width], x, y, 1, 0);
    }
  }
  const colourOf = (key) => (key === ACTIVE ? active : FLAGS.find(([bit]) => bit === key)?.[1] ?? structures[key - 1]?.colour) ?? [255, 255, 255];
  const rank = (key) => (key === ACTIVE ? NUMBER : key);
  const outlines = [...paths].sort(([a], [b]) => rank(a) - rank(b)).map(([key, path]) => ({ path, colour: rgb(colourOf(key)), width: key > NUMBER ? 1.7 : 1 }));
  return { fills: toCanvas(pixels, size), outlines };
}

function setWindow(level, width) {
  if (!Number.isFinite(level) || !(width > 0)) return;
  state.window = [level, width];
  const digits = width < 20 ? 2 : 0;
  [$("level").value, $("width").value] = state.window.map((value) => +value.toFixed(digits));
  $("preset").value = Object.keys(WINDOWS).find((name) => String(WINDOWS[name]) === String(state.window)) ?? "";
  tell("look");
}

export function resetViews() {
  for (const plane of planes) Object.assign(plane, { zoom: 1, pan: [0, 0] });
  tell("look", "reset");
}

/** Move the cross to a voxel, and zoom in on so many millimetres around it. */
export function closeUp(voxel, millimetres) {
  moveTo(voxel);
  for (const plane of planes) {
    plane.zoom = Math.max((plane.zoom * Math.min(plane.pane.clientWidth, plane.pane.clientHeight)) / millimetres / plane.pixelsPerMm, 1);
    plane.pan = [plane.across, plane.down].map((axis) => (plane.zoom > 1 ? voxel[axis] + 0.5 - state.case.shape[axis] / 2 : 0));
  }
  tell("look");
}

function drawCrosses() {
  isCrossDue = false;
  for (const plane of planes) if (plane.loaded?.index === state.cursor[plane.axis]) plane.draw();
}

let revision = 0, hasOwnWindow = false, isCrossDue = false;
export const planes = [new Plane("axial", 0, 1, 2, "RLAP"), new Plane("coronal", 1, 0, 2, "RLSI"), new Plane("sagittal", 2, 0, 1, "APSI")];
export const loadPlanes = () => Promise.all(planes.map((plane) => plane.load()));

function chooseChannel(number) {
  const channel = state.case.channels[(state.channel = number)];
  $("preset").hidden = !channel?.is_hu;
  if (channel && !(hasOwnWindow && channel.is_hu)) setWindow(...channel.window);
  hasOwnWindow = Boolean(channel?.is_hu); // a window in HU stays from case to case
}

on("opened", () => {
  for (const plane of planes) Object.assign(plane, { loaded: null, zoom: 1, pan: [0, 0] }).pane.ariaBusy = true;
  Object.assign(state, { marks: [], surface: "" });
  tell("look");
  if (!hasResult()) return;
  const { channels, focus } = state.case;
  fill($("channel"), channels.map((own, n) => el("option", { value: n }, own.name))).hidden = channels.length < 2;
  revision++;
  chooseChannel(0);
  moveTo(focus);
});
on("masks", () => {
  revision++;
  for (const plane of planes) plane.pane.ariaBusy = true;
  loadPlanes();
});
on("cursor", () => {
  for (const plane of planes) plane.pane.ariaBusy = true;
  loadPlanes();
  if (!isCrossDue) requestAnimationFrame(drawCrosses);
  isCrossDue = true;
});
on("look", () => planes.forEach((plane) => plane.draw()));
fill($("preset"), el("option", { value: "", hidden: true }, "Custom"), Object.keys(WINDOWS).map((name) => el("option", {}, name)));
$("preset").onchange = () => setWindow(...WINDOWS[$("preset").value]);
$("level").onchange = $("width").onchange = () => setWindow($("level").valueAsNumber, $("width").valueAsNumber);
$("channel").onchange = () => {
  chooseChannel(+$("channel").value);
  tell("masks");
};
