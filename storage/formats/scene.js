"use strict";
const byId = (id) => document.getElementById(id);
const scene = JSON.parse(byId("scene").textContent);
const RAMP = [[215, 48, 39], [252, 141, 89], [254, 224, 144], [145, 191, 219], [69, 117, 180]];
const TIME_RAMP = [[90, 40, 200], [30, 140, 230], [30, 200, 150], [170, 230, 50], [255, 255, 210]];

// The screen's right and up, in LPS. The projection is orthographic, so one scale bar holds everywhere.
const VIEWS = {
  Anterior: [[1, 0, 0], [0, 0, 1]],
  Posterior: [[-1, 0, 0], [0, 0, 1]],
  Right: [[0, -1, 0], [0, 0, 1]],
  Left: [[0, 1, 0], [0, 0, 1]],
  Superior: [[-1, 0, 0], [0, -1, 0]],
  Inferior: [[1, 0, 0], [0, -1, 0]],
};

const VERTEX_SHADER = `#version 300 es
uniform mat3 turn;
uniform vec3 centre, zoom;
uniform vec2 shift;
layout(location = 0) in vec3 position;
layout(location = 1) in vec3 normal;
layout(location = 2) in vec3 colour;
out vec3 facing, paint;
void main() {
  facing = normal * turn;
  paint = colour;
  gl_Position = vec4(((position - centre) * turn + vec3(shift, 0)) * zoom, 1);
}`;
const FRAGMENT_SHADER = `#version 300 es
precision highp float;
uniform float opacity;
in vec3 facing, paint;
out vec4 result;
void main() {
  vec3 n = normalize(facing + vec3(0, 0, 1e-6));
  n *= n.z < 0.0 ? -1.0 : 1.0;
  float lit = max(dot(n, normalize(vec3(-0.35, 0.45, 0.82))), 0.0);
  float alpha = opacity + (1.0 - opacity) * opacity * pow(1.0 - n.z, 2.0);
  result = vec4(min(paint * (0.35 + 0.65 * lit) + 0.12 * pow(lit, 30.0), 1.0), 1) * alpha;
}`;

const dot = (a, b) => a[0] * b[0] + a[1] * b[1] + a[2] * b[2];
const cross = (a, b) => [a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]];
const blend = (a, p, b, q) => a.map((value, n) => value * p + b[n] * q);
const css = (colour) => `rgb(${colour.map(Number)})`;

function make(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

async function unpack(text, Type) {
  const letters = atob(text);
  const bytes = new Uint8Array(letters.length);
  for (let n = 0; n < bytes.length; n++) bytes[n] = letters.charCodeAt(n);
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  return new Type(await new Response(stream).arrayBuffer());
}

function accumulate(rows) {
  for (let n = 3; n < rows.length; n++) rows[n] += rows[n - 3];
  return rows;
}

function normalsOf(points, faces) {
  const normals = new Float32Array(points.length);
  const edge = (from, to) => [points[to] - points[from], points[to + 1] - points[from + 1], points[to + 2] - points[from + 2]];
  for (let n = 0; n < faces.length; n += 3) {
    const normal = cross(edge(3 * faces[n], 3 * faces[n + 1]), edge(3 * faces[n], 3 * faces[n + 2]));
    for (let corner = 0; corner < 3; corner++) for (let axis = 0; axis < 3; axis++) normals[3 * faces[n + corner] + axis] += normal[axis];
  }
  return normals;
}

function rampColour(value, { low, high, ramp }) {
  const at = Math.min(Math.max((value - low) / (high - low || 1), 0), 1) * (ramp.length - 1);
  const below = Math.min(Math.floor(at), ramp.length - 2);
  return blend(ramp[below], below + 1 - at, ramp[below + 1], at - below);
}

async function upload(gl, surface) {
  const steps = accumulate(await unpack(surface.vertices, Uint16Array));
  const points = new Float32Array(steps).map((step, n) => surface.low[n % 3] + step * surface.scale[n % 3]);
  const faces = accumulate(await unpack(surface.faces, Uint32Array));
  const values = surface.values && (await unpack(surface.values, Float32Array));
  const colours = new Uint8Array(points.length);
  for (let n = 0; 3 * n < colours.length; n++) {
    colours.set(values && !Number.isNaN(values[n]) ? rampColour(values[n], surface.legend) : surface.colour, 3 * n);
  }
  gl.bindVertexArray((surface.buffers = gl.createVertexArray()));
  [points, normalsOf(points, faces), colours].forEach((data, location) => {
    gl.bindBuffer(gl.ARRAY_BUFFER, gl.createBuffer());
    gl.bufferData(gl.ARRAY_BUFFER, data, gl.STATIC_DRAW);
    gl.enableVertexAttribArray(location);
    gl.vertexAttribPointer(location, 3, data === colours ? gl.UNSIGNED_BYTE : gl.FLOAT, data === colours, 0, 0);
  });
  gl.bindBuffer(gl.ELEMENT_ARRAY_BUFFER, gl.createBuffer());
  gl.bufferData(gl.ELEMENT_ARRAY_BUFFER, faces, gl.STATIC_DRAW);
  surface.count = faces.length;
}

function compile(gl) {
  const program = gl.createProgram();
  for (const [kind, source] of [[gl.VERTEX_SHADER, VERTEX_SHADER], [gl.FRAGMENT_SHADER, FRAGMENT_SHADER]]) {
    const shader = gl.createShader(kind);
    gl.shaderSource(shader, source);
    gl.compileShader(shader);
    gl.attachShader(program, shader);
  }
  gl.linkProgram(program);
  if (!gl.getProgramParameter(program, gl.LINK_STATUS)) throw new Error(gl.getProgramInfoLog(program));
  gl.useProgram(program);
  return (name) => gl.getUniformLocation(program, name);
}

class Camera {
  constructor(surfaces) {
    const corners = surfaces.flatMap(({ low, scale }) => [low, blend(low, 1, scale, 65535)]);
    const [low, high] = [Math.min, Math.max].map((pick) => [0, 1, 2].map((axis) => pick(...corners.map((c) => c[axis]))));
    this.centre = corners.length ? blend(low, 0.5, high, 0.5) : [0, 0, 0];
    this.radius = corners.length ? Math.max(Math.hypot(...blend(high, 0.5, low, -0.5)), 1) : 100;
    this.face(VIEWS.Anterior);
  }

  face([right, up]) {
    Object.assign(this, { right, up, shift: [0, 0], reach: 0.85 * this.radius });
  }

  get toward() {
    return cross(this.right, this.up);
  }

  // CSS pixels a millimetre.
  get scale() {
    return Math.min(byId("solid").clientWidth, byId("solid").clientHeight) / (2 * this.reach);
  }

  turn(across, down) {
    this.right = blend(this.right, Math.cos(across), this.toward, Math.sin(across));
    this.up = blend(this.up, Math.cos(down), this.toward, -Math.sin(down));
    this.up = cross(this.toward, this.right);
    for (const axis of ["right", "up"]) this[axis] = this[axis].map((part, _, all) => part / Math.hypot(...all));
  }

  zoom(factor) {
    this.reach = Math.min(Math.max(this.reach / factor, this.radius / 100), 5 * this.radius);
  }
}

// Solid surfaces first; then the far sides of those that are seen through, and their near sides.
function drawSurfaces(gl, uniform, camera, surfaces) {
  const { clientWidth: width, clientHeight: height } = gl.canvas;
  gl.viewport(0, 0, gl.drawingBufferWidth, gl.drawingBufferHeight);
  gl.depthMask(true);
  gl.clear(gl.COLOR_BUFFER_BIT | gl.DEPTH_BUFFER_BIT);
  gl.uniformMatrix3fv(uniform("turn"), false, [...camera.right, ...camera.up, ...camera.toward]);
  gl.uniform3fv(uniform("centre"), camera.centre);
  gl.uniform2fv(uniform("shift"), camera.shift);
  gl.uniform3f(uniform("zoom"), (2 * camera.scale) / width, (2 * camera.scale) / height, -0.99 / camera.radius);
  const draw = (surface) => {
    gl.uniform1f(uniform("opacity"), surface.opacity);
    gl.bindVertexArray(surface.buffers);
    gl.drawElements(gl.TRIANGLES, surface.count, gl.UNSIGNED_INT, 0);
  };
  gl.disable(gl.CULL_FACE);
  surfaces.filter((surface) => surface.opacity >= 1).forEach(draw);
  const clear = surfaces.filter((surface) => surface.opacity < 1).sort((a, b) => a.opacity - b.opacity);
  gl.depthMask(false);
  gl.enable(gl.CULL_FACE);
  for (const hidden of [gl.FRONT, gl.BACK]) {
    gl.cullFace(hidden);
    clear.forEach(draw);
    clear.reverse();
  }
}

function drawOverlay(pen, camera, lines, tags) {
  const { clientWidth: width, clientHeight: height } = pen.canvas;
  const { scale, right, up, centre, shift } = camera;
  const project = (point) => {
    const offset = blend(centre, -1, point, 1);
    return [width / 2 + scale * (dot(offset, right) + shift[0]), height / 2 - scale * (dot(offset, up) + shift[1])];
  };
  const stroke = (points, colour, lineWidth = 1.5) => {
    pen.beginPath();
    points.forEach((point, n) => (n && Number.isFinite(points[n - 1][0]) ? pen.lineTo(...point) : pen.moveTo(...point)));
    Object.assign(pen, { strokeStyle: colour, lineWidth }).stroke();
  };
  const write = (text, x, y) => {
    Object.assign(pen, { strokeStyle: "#000", lineWidth: 3, fillStyle: "#fff" }).strokeText(text, x, y);
    pen.fillText(text, x, y);
  };
  pen.setTransform(devicePixelRatio, 0, 0, devicePixelRatio, 0, 0);
  pen.clearRect(0, 0, width, height);
  Object.assign(pen, { font: "14px system-ui, sans-serif", textAlign: "center", textBaseline: "middle", lineJoin: "round" });
  for (const line of lines) {
    const points = Array.from({ length: line.points.length / 3 }, (_, n) => project(line.points.subarray(3 * n, 3 * n + 3)));
    if (line.values) points.forEach((point, n) => n && stroke([points[n - 1], point], css(rampColour(line.values[n], line.legend)), 3));
    else stroke(points, css(line.colour));
    pen.beginPath();
    pen.arc(...points[0], 5, 0, 2 * Math.PI);
    Object.assign(pen, { fillStyle: css(line.colour) }).fill();
  }
  for (const tag of tags) write(tag.text, ...project(tag.point));
  [..."LPS"].forEach((letter, axis) => {
    const tip = (length) => [60 + length * right[axis], height - 60 - length * up[axis]];
    stroke([tip(0), tip(32)], "#9aa5b4");
    if (Math.hypot(right[axis], up[axis]) > 0.2) write(letter, ...tip(44));
  });
  const length = [500, 200, 100, 50, 20, 10, 5, 2, 1].find((mm) => mm * scale <= 180) ?? 1;
  stroke([[width - 24 - length * scale, height - 24], [width - 24, height - 24]], "#e4e8ee");
  write(`${length} mm`, width - 24 - (length * scale) / 2, height - 38);
}

const gradient = (ramp) => `linear-gradient(to right, ${ramp.map(css)})`;

// Items of one name share a switch.
function addSwitches(items, redraw) {
  const switches = new Map();
  for (const { name, colour, shown, legend } of items) {
    if (switches.has(name)) continue;
    switches.set(name, make("input", { type: "checkbox", checked: shown, onchange: redraw }));
    const swatch = make("span", { className: "swatch" });
    swatch.style.background = legend ? gradient(legend.ramp) : css(colour);
    byId("switches").append(make("label", {}, switches.get(name), swatch, name));
  }
  return switches;
}

// The address picks a variant, and may name items to leave out: #second/cutting path. A page around the scene is told.
function addVariants(items, switches, redraw) {
  let current, leftOut;
  const isOffered = (item) => (!item.variant || item.variant === current?.name) && !leftOut.includes(item.name);
  const radios = scene.variants.map(({ name }) => {
    const onchange = () => (pick(name), parent.postMessage({ variant: name }, "*"));
    const radio = make("input", { type: "radio", name: "variant", value: name, onchange });
    byId("variants").append(make("label", {}, radio, ` ${name}`));
    return radio;
  });
  function pick(name) {
    current = [name, scene.first].map((wanted) => scene.variants.find((variant) => variant.name === wanted)).find(Boolean);
    for (const radio of radios) radio.checked = radio.value === current?.name;
    Object.assign(byId("verdict"), { textContent: current?.caption ?? "", className: current?.alert ? "alert" : "" });
    for (const [own, input] of switches) input.parentNode.hidden = !items.some((item) => item.name === own && isOffered(item));
    redraw();
  }
  function follow() {
    const [name, ...others] = location.hash.slice(1).replaceAll("%20", " ").split("/");
    leftOut = others;
    pick(name);
  }
  addEventListener("hashchange", follow);
  follow();
  return isOffered;
}

function legendOf({ title, low, high, ramp, isOpen }) {
  const bar = make("div", { className: "ramp" });
  bar.style.background = gradient(ramp);
  const ticks = [(isOpen ? "≤ " : "") + low, `${+((low + high) / 2).toPrecision(4)}`, (isOpen ? "≥ " : "") + high];
  return make("div", {}, title, bar, make("div", { className: "ticks" }, ...ticks.map((text) => make("span", {}, text))));
}

function addControls(canvas, camera, redraw) {
  const on = (name, handle) => canvas.addEventListener(name, (event) => handle(event) === false || (event.preventDefault(), redraw()), { passive: false });
  let last;
  on("pointerdown", (event) => (canvas.focus(), canvas.setPointerCapture((last = event).pointerId)));
  on("pointermove", (event) => {
    if (!event.buttons || event.pointerId !== last?.pointerId) return false;
    const [across, down] = [event.clientX - last.clientX, event.clientY - last.clientY];
    last = event;
    if (event.shiftKey || event.buttons !== 1) camera.shift = blend(camera.shift, 1, [across, -down], 1 / camera.scale);
    else camera.turn(across / 150, down / 150);
  });
  on("contextmenu", () => true);
  on("wheel", (event) => camera.zoom(1.1 ** -Math.sign(event.deltaY)));
  on("keydown", ({ key, ctrlKey, metaKey, altKey }) => {
    const turn = { ArrowLeft: [-0.1, 0], ArrowRight: [0.1, 0], ArrowUp: [0, -0.1], ArrowDown: [0, 0.1] }[key];
    const zoom = { "+": 1.1, "=": 1.1, "-": 1 / 1.1 }[key];
    if (ctrlKey || metaKey || altKey || !(turn || zoom)) return false;
    turn ? camera.turn(...turn) : camera.zoom(zoom);
  });
  for (const [name, view] of Object.entries(VIEWS)) {
    byId("views").append(make("button", { onclick: () => (camera.face(view), redraw()) }, name));
  }
}

async function start() {
  const [, name] = decodeURIComponent(location.pathname).match(/([^/]+)\.ome\.zarr\/[^/]+\/[^/]+$/) ?? [];
  document.querySelector("h1").textContent = document.title = name ?? document.title;
  byId("caption").textContent = scene.caption;
  const gl = byId("solid").getContext("webgl2");
  if (!gl) throw new Error("this browser has no WebGL 2");
  const [uniform, pen, camera] = [compile(gl), byId("overlay").getContext("2d"), new Camera(scene.surfaces)];
  gl.enable(gl.DEPTH_TEST);
  gl.enable(gl.BLEND);
  gl.blendFunc(gl.ONE, gl.ONE_MINUS_SRC_ALPHA);
  const legend = scene.legend && { ...scene.legend, ramp: RAMP, isOpen: true };
  for (const surface of scene.surfaces) await upload(gl, Object.assign(surface, { legend: surface.values && legend }));
  for (const line of scene.lines) {
    line.points = await unpack(line.points, Float32Array);
    line.values &&= await unpack(line.values, Float32Array);
    line.legend = line.values && { title: line.title, low: 0, high: +line.values.at(-1).toPrecision(3), ramp: TIME_RAMP };
  }

  let isWaiting = false;
  function redraw() {
    if (isWaiting) return;
    isWaiting = true;
    document.body.ariaBusy = "true";
    requestAnimationFrame(() => {
      for (const { canvas } of [gl, pen]) {
        const [width, height] = [canvas.clientWidth, canvas.clientHeight].map((size) => Math.round(size * devicePixelRatio));
        if (canvas.width !== width || canvas.height !== height) Object.assign(canvas, { width, height });
      }
      drawSurfaces(gl, uniform, camera, scene.surfaces.filter(isOn));
      drawOverlay(pen, camera, scene.lines.filter(isOn), tags.filter(isOn));
      byId("legend").replaceChildren(...[...new Set(items.filter(isOn).map((item) => item.legend))].filter(Boolean).map(legendOf));
      isWaiting = false;
      document.body.ariaBusy = "false";
    });
  }
  const tags = scene.tags.map((tag) => ({ ...tag, colour: [255, 255, 255], shown: true }));
  const items = [...scene.surfaces, ...scene.lines, ...tags];
  const switches = addSwitches(items, redraw);
  const isOffered = addVariants(items, switches, redraw);
  const isOn = (item) => isOffered(item) && switches.get(item.name).checked;
  if (!scene.surfaces.length) byId("status").textContent = "Every mask is empty.";
  addControls(pen.canvas, camera, redraw);
  addEventListener("resize", redraw);
  redraw();
}

start().catch((error) => (byId("status").textContent = `The scene cannot be shown: ${error.message}.`));
