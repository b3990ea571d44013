/* A library with rocJPEG's interface and limits, which decodes into host memory.
 *
 * It parses the header, crops and converts colours itself. `decode_ycbcr`, which the tests set, does
 * the entropy decoding. Other variables switch on the faults of older versions.
 */
#include <stdint.h>
#include <stdlib.h>

typedef struct {
    uint8_t *channel[4];
    uint32_t pitch[4];
} Image;

typedef struct {
    int output_format;
    struct { int16_t left, top, right, bottom; } crop;
    struct { uint32_t width, height; } target;
} Parameters;

typedef struct {
    const uint8_t *data;
    size_t length;
    int width, height, components, subsampling;
} Stream;

enum { NOT_INITIALIZED = -1, INVALID = -2, BAD_JPEG = -3, NOT_SUPPORTED = -4, OUT_OF_MEMORY = -5 };

/* Writes three bytes for each pixel, and returns whether it could. */
int (*decode_ycbcr)(const uint8_t *data, size_t length, uint8_t *pixels);
int one_crop_for_all, uses_bt709, shifts_crops, has_no_engine, is_out_of_memory, max_side = 16384;
int largest_batch;

const char *rocJpegGetErrorName(int status) {
    return status == NOT_INITIALIZED ? "ROCJPEG_STATUS_NOT_INITIALIZED" : "UNKNOWN_ERROR";
}

int rocJpegCreate(int backend, int device, void **handle) {
    *handle = malloc(1);
    return has_no_engine ? NOT_INITIALIZED : backend || device ? INVALID : 0;
}

int rocJpegStreamCreate(void **stream) {
    *stream = calloc(1, sizeof(Stream));
    return 0;
}

int rocJpegStreamParse(const uint8_t *data, size_t length, Stream *stream) {
    for (size_t at = 2; at + 19 < length && data[at] == 0xFF;) {
        const uint8_t *segment = data + at + 4;
        if (data[at + 1] == 0xC0) {
            int factors = segment[7], components = segment[5];
            int subsampling = components == 1 ? 5 : factors == 0x11 ? 0 : factors == 0x12 ? 1
                : factors == 0x21 ? 2 : factors == 0x22 ? 3 : -1;
            int width = segment[3] << 8 | segment[4], height = segment[1] << 8 | segment[2];
            *stream = (Stream){data, length, width, height, components, subsampling};
            return 0;
        }
        at += 2 + (data[at + 2] << 8 | data[at + 3]);
    }
    return BAD_JPEG;
}

int rocJpegGetImageInfo(void *handle, Stream *stream, uint8_t *components, int *subsampling,
                        uint32_t *widths, uint32_t *heights) {
    *components = stream->components, *subsampling = stream->subsampling;
    for (int n = 0; n < 4; n++) widths[n] = stream->width, heights[n] = stream->height;
    return handle ? 0 : INVALID;
}

static uint8_t level(double value) { return value < 0 ? 0 : value > 255 ? 255 : value + 0.5; }

static int decode(const Stream *stream, const Parameters *parameters, const Image *image) {
    int width = stream->width, height = stream->height;
    if (parameters->output_format != 3 || parameters->target.width) return INVALID;
    if (width < 64 || height < 64 || width > max_side || height > max_side) return NOT_SUPPORTED;
    int left = parameters->crop.left, top = parameters->crop.top;
    int columns = parameters->crop.right - left, rows = parameters->crop.bottom - top;
    if (columns <= 0 || rows <= 0) left = top = 0, columns = width, rows = height;
    else if ((left | top | columns | rows) % 16 || left + columns > width || top + rows > height)
        return INVALID;
    uint8_t *pixels = malloc(3 * (size_t)width * height);
    int status = decode_ycbcr(stream->data, stream->length, pixels) ? 0 : BAD_JPEG;
    double red = uses_bt709 ? 0.2126 : 0.299, blue = uses_bt709 ? 0.0722 : 0.114;
    /* As a kernel does, it writes whole blocks of 8 by 2 pixels. */
    for (int row = 0; row < (rows + 1) / 2 * 2 && !status; row++) {
        for (int column = 0; column < (columns + 7) / 8 * 8; column++) {
            int x = (left + column + shifts_crops) % width, y = (top + row) % height;
            const uint8_t *in = pixels + 3 * ((size_t)y * width + x);
            uint8_t *out = image->channel[0] + (size_t)row * image->pitch[0] + 3 * column;
            double r = in[0] + 2 * (1 - red) * (in[2] - 128);
            double b = in[0] + 2 * (1 - blue) * (in[1] - 128);
            double g = (in[0] - red * r - blue * b) / (1 - red - blue);
            out[0] = level(r), out[1] = level(g), out[2] = level(b);
        }
    }
    free(pixels);
    return status;
}

int rocJpegDecodeBatched(void *handle, Stream **streams, int count, const Parameters *parameters,
                         Image *images) {
    int status = is_out_of_memory ? OUT_OF_MEMORY : handle && count > 0 ? 0 : INVALID;
    for (int n = 0; n < count && !status; n++)
        status = decode(streams[n], parameters + (one_crop_for_all ? 0 : n), images + n);
    if (!status && count > largest_batch) largest_batch = count;
    return status;
}
