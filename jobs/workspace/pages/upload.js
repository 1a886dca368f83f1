// The dialog that uploads a case and has it measured.

import { Refusal, post } from "./api.js";
import { openCase, startJob } from "./cohort.js";
import { $ } from "./dom.js";
import { state } from "./state.js";

const form = $("upload-form"), MOST_BYTES = 4 * 2 ** 30;
let sending = null;

function showFields() {
  for (const set of form.querySelectorAll("fieldset")) set.disabled = set.dataset.masks !== form.masks.value;
  const fixed = state.cohort.segmenter;
  form.segmenter.parentNode.hidden = Boolean(fixed);
  if (fixed) $("segmenter-note").textContent = `This folder uses ${fixed}.`;
}

function endingOf(file) {
  const ending = file.name.toLowerCase().match(/\.(nii|nii\.gz|zip)$/)?.[0];
  if (!ending) throw new Refusal(`${file.name} is not a .nii, .nii.gz or .zip file. Convert it, or zip its DICOM folder.`);
  if (file.size > MOST_BYTES) throw new Refusal(`${file.name} is larger than 4 GB. Use 'ctprep liver' for it.`);
  return ending;
}

/** `fetch` cannot say how far an upload has got. */
const put = (path, file, advance) => new Promise((resolve, reject) => {
  const call = (sending = Object.assign(new XMLHttpRequest(), { responseType: "json" }));
  call.upload.onprogress = (event) => advance(event.loaded);
  call.onloadend = () => (call.status === 200 ? resolve() : reject(new Refusal(call.response?.error ?? "The upload was interrupted.")));
  call.open("PUT", path);
  call.send(file);
});

async function upload() {
  const given = new FormData(form), name = given.get("case"), path = `api/uploads/${encodeURIComponent(name)}`;
  const files = [...given].filter(([, file]) => file instanceof File && file.name).map(([role, file]) => [role, file, endingOf(file)]);
  if (given.get("masks") === "files" && files.length < 2) throw new Refusal("Choose at least one mask, or have a segmenter make them.");
  const bar = Object.assign($("upload-progress"), { hidden: false, value: 0, max: files.reduce((sum, own) => sum + own[1].size, 1) });
  await post(path);
  for (const [role, file, ending] of files) {
    const done = bar.value;
    await put(`${path}/${role}?ending=${ending}`, file, (sent) => (bar.value = done + sent));
  }
  await post(`${path}/finish`, { labels: given.get("values") ?? "" });
  $("upload").close();
  await startJob("resume", state.cohort.segmenter ? {} : { segmenter: given.get("segmenter") });
  return name;
}

form.onsubmit = async (event) => {
  event.preventDefault();
  $("upload-problem").hidden = event.submitter.disabled = true;
  try {
    openCase(await upload());
  } catch (error) {
    Object.assign($("upload-problem"), { hidden: false, textContent: error.message });
  } finally {
    event.submitter.disabled = false;
    $("upload-progress").hidden = true;
  }
};
form.masks.onchange = showFields;
$("close-upload").onclick = () => $("upload").close();
$("upload").onclose = () => sending?.abort();
$("open-upload").onclick = () => {
  form.reset();
  form.case.value = `case_${state.cohort.cases.length + 1}`;
  $("upload-problem").hidden = true;
  showFields();
  $("upload").showModal();
};
