// Gradio runs this once, and gives it `trigger`, which starts the event of that name in layout.py.

// Show the visitor's state after a press, and on coming back from another window.
for (const name of ["pressed", "visibilitychange"]) {
  document.addEventListener(name, () => document.hidden || trigger("focus"));
}

document.addEventListener("click", (event) => {
  const button = event.target.closest("button");
  if (!button) return;
  // A double click counts once.
  if (event.detail > 1 && button.dataset.action !== "undo") return event.stopPropagation();
  if (button.matches(".paste")) pasteFromClipboard();
  if (!button.dataset.action) return;
  if (button.dataset.action === "delete" && !confirm("Delete this image?")) return;
  trigger("click", { ...button.dataset, pressed: Date.now() });
  // On a phone, what the button changes is far from it.
  const changed = { select: "#result", again: "#prompt", restore: "#prompt", "use-as-input": "#prompt" };
  document.querySelector(changed[button.dataset.action])?.scrollIntoView({ block: "nearest" });
}, { capture: true });

// Images that are pasted or dropped go the way of those that are picked with the open tab's button.

function upload(files) {
  const row = [...document.querySelectorAll(".adding")].find((row) => row.offsetParent);
  if (!row || !files.length) return false;
  const transfer = new DataTransfer();
  for (const file of files) transfer.items.add(file);
  const input = row.querySelector("input[type=file]");
  input.files = transfer.files;
  input.dispatchEvent(new Event("change", { bubbles: true }));
  return true;
}

async function pasteFromClipboard() {
  const items = (await navigator.clipboard?.read().catch(() => [])) ?? [];
  const item = items.find((item) => item.types.includes("image/png"));
  if (item) upload([new File([await item.getType("image/png")], "pasted.png")]);
  else alert("The browser gave this page no image from the clipboard. Copy one, or paste it into the text box.");
}

document.addEventListener("paste", (event) => {
  // Text from a word processor comes with an image of itself.
  if (!event.clipboardData.types.includes("text/rtf") && upload(event.clipboardData.files)) event.preventDefault();
});
document.addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
document.addEventListener("drop", (event) => upload(event.dataTransfer.files) && event.preventDefault());

// The brush. A stroke is shown here while it is painted, and is then sent to the server, which keeps the mask.

document.addEventListener("pointerdown", (down) => {
  const canvas = down.target.closest("svg.canvas");
  if (!canvas || down.button || !down.isPrimary) return;
  const { width: imageWidth, height: imageHeight } = canvas.viewBox.baseVal;
  const width = (Math.max(imageWidth, imageHeight) * document.querySelector(".brush-width").value) / 100;
  const line = document.createElementNS(canvas.namespaceURI, "polyline");
  line.setAttribute("stroke-width", width);
  const points = [];
  const extend = (event) => {
    const { x, y } = new DOMPoint(event.clientX, event.clientY).matrixTransform(canvas.getScreenCTM().inverse());
    points.push([x, y]);
    line.setAttribute("points", [points[0], ...points].join(" "));
    canvas.querySelector(".strokes").append(line); // each time, as an update of the view may have removed it
  };
  extend(down);
  canvas.setPointerCapture(down.pointerId);
  canvas.onpointermove = extend;
  canvas.onlostpointercapture = () => {
    canvas.onpointermove = null;
    trigger("click", { action: "paint", tab: "image", width, points });
  };
});
