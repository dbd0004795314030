// Fits an image to a model's input as popcnn does, which is with Pillow's filters.
// A canvas could scale it too, but each browser has its own filter, and the scores would change.

const FILTERS = {
  antialiased: { radius: 1, weight: (x) => Math.max(1 - x, 0) },
  bicubic: {
    radius: 2,
    weight: (x) => (x < 1 ? (1.5 * x - 2.5) * x * x + 1 : x < 2 ? (2 - x) ** 2 * (1 - x) * 0.5 : 0),
  },
};
const ONE = 2 ** 22; // Pillow's weights are whole multiples of its inverse

/** From opaque RGBA, as in an `ImageData`, to the pixels that the model takes. */
export function fit(image, { preprocessing, inputs }) {
  if (!preprocessing) throw new Error("the model takes floats. Export it with --scale");
  const { resize, interpolation, crop_fraction: fraction } = preprocessing;
  const [height, width, channels] = inputs[0].shape;
  if (channels !== 1 && channels !== 3) throw new Error("only grey and RGB models are supported");
  const pixels = colours(image.data, channels);
  if (image.width === width && image.height === height && !fraction) return pixels;

  const filter = FILTERS[interpolation];
  if (!resize) throw new Error(`the model takes ${width}x${height} pixels, and names no resize`);
  if (!filter || !["stretch", "crop"].includes(resize)) {
    throw new Error(`the resize ${resize}, with the filter ${interpolation}, is not supported`);
  }
  const [rows, columns] = spans([image.height, image.width], [height, width], resize, fraction);
  const narrow = resample(pixels, image.width, width, channels, columns, filter);
  return resample(narrow, image.height, height, width * channels, rows, filter);
}

function colours(rgba, channels) {
  const pixels = new Uint8Array((rgba.length / 4) * channels);
  for (let from = 0, to = 0; from < rgba.length; from += 4) {
    if (channels === 3) {
      for (let colour = 0; colour < 3; colour++) pixels[to++] = rgba[from + colour];
    } else {
      const grey = 19595 * rgba[from] + 38470 * rgba[from + 1] + 7471 * rgba[from + 2];
      pixels[to++] = Math.round(grey / 65536);
    }
  }
  return pixels;
}

/** For rows and for columns: where the input starts in the image, and the size of its pixels. */
function spans(size, input, resize, fraction) {
  if (!fraction) {
    const steps = size.map((length, axis) => length / input[axis]);
    return size.map((length, axis) => {
      const step = resize === "crop" ? Math.min(...steps) : steps[axis];
      return { start: (length - step * input[axis]) / 2, step };
    });
  }
  const resized = input.map((length) => Math.floor(length / fraction));
  if (resize === "crop") {
    const long = size[1] * resized[0] > resized[1] * size[0] ? 1 : 0;
    resized[long] = Math.floor((size[long] * resized[1 - long]) / size[1 - long]);
  }
  return size.map((length, axis) => {
    const half = (resized[axis] - input[axis]) / 2;
    const margin = half % 1 ? 2 * Math.round(half / 2) : half; // ties go to even
    return { start: (margin * length) / resized[axis], step: length / resized[axis] };
  });
}

/** Changes the length of one axis, along which neighbours lie `stride` values apart. */
function resample(values, length, wanted, stride, { start, step }, { radius, weight }) {
  const lines = values.length / (length * stride);
  const result = new Uint8ClampedArray(lines * wanted * stride);
  const widening = Math.max(step, 1);
  for (let position = 0; position < wanted; position++) {
    const centre = start + (position + 0.5) * step;
    const first = Math.max(Math.round(centre - radius * widening), 0);
    const end = Math.min(Math.round(centre + radius * widening), length);
    const raw = Array.from({ length: end - first }, (_, tap) =>
      weight(Math.abs(first + tap + 0.5 - centre) / widening),
    );
    const total = raw.reduce((a, b) => a + b);
    const weights = raw.map((share) => Math.round((share / total) * ONE));
    for (let line = 0; line < lines; line++) {
      for (let offset = 0; offset < stride; offset++) {
        const at = (line * length + first) * stride + offset;
        let sum = 0;
        for (let n = 0; n < weights.length; n++) sum += weights[n] * values[at + n * stride];
        result[(line * wanted + position) * stride + offset] = Math.round(sum / ONE);
      }
    }
  }
  return result;
}
