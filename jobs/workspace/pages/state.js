// What the parts of the page share. Whoever changes it says so with `tell`.

export const state = {
  cohort: null, // "cohort": the list of cases
  status: { tasks: [], problems: {}, unsaved: [] }, // "status": what the server is working on
  case: null, // "opened" for another case, then "case" for any news of it
  tab: "case", // "tab"
  cursor: [0, 0, 0], // "cursor": a voxel, as z, y, x
  channel: 0, // "masks"
  hidden: new Set(), // "masks": names of structures
  areMasksOff: false, // "look"
  structure: "", // "masks": the one that the tools change
  surface: "", // "masks": the key of the resection surface on show
  window: [50, 400], // "look": level and width
  tool: "look", // "look"
  clicks: [], // "look"
  marks: [], // "look": lines between two voxels, such as a lesion's diameter
};

const events = new EventTarget();
export const tell = (...names) => names.forEach((name) => events.dispatchEvent(new Event(name)));
export const on = (names, react) => names.split(" ").forEach((name) => events.addEventListener(name, () => react()));

export const hasResult = () => Boolean(state.case?.shape);
export const isBusy = (title) => state.status.tasks.some((task) => task.case === state.case?.name && task.title === title);

export function moveTo(voxel) {
  state.cursor = voxel.map((at, axis) => Math.min(Math.max(Math.round(at), 0), state.case.shape[axis] - 1));
  tell("cursor");
}

/** From z, y, x to millimetres in LPS. */
export const worldOf = (voxel) => state.case.affine.slice(0, 3).map((row) => row[3] + voxel.reduce((sum, at, n) => sum + at * row[n], 0));

/** The inverse of `worldOf`. The stored axes are perpendicular. */
export function voxelOf(point) {
  const { affine, spacing } = state.case;
  return spacing.map((step, n) => point.reduce((sum, at, k) => sum + (at - affine[k][3]) * affine[k][n], 0) / step ** 2);
}
