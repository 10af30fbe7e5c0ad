/* Print the embedding of a sentence: embed FOLDER SENTENCE */
#include <ctype.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "minilm.h"

enum { UNKNOWN = 100, START = 101, END = 102, MOST_TOKENS = 256, VOCABULARY = 30522, LONGEST = 64 };

static char vocabulary[VOCABULARY][LONGEST];

static int read_vocabulary(const char *path) {
    FILE *file = fopen(path, "r");
    if (!file) return 0;
    int count = 0;
    while (count < VOCABULARY && fscanf(file, "%63s", vocabulary[count]) == 1) count++;
    fclose(file);
    return count == VOCABULARY;
}

static int find_piece(const char *text, int length, int continues_word) {
    char piece[LONGEST];
    if (snprintf(piece, LONGEST, "%s%.*s", continues_word ? "##" : "", length, text) >= LONGEST)
        return -1;
    for (char *letter = piece; *letter; letter++) *letter = tolower((unsigned char)*letter);
    for (int id = 0; id < VOCABULARY; id++)
        if (!strcmp(vocabulary[id], piece)) return id;
    return -1;
}

/* WordPiece for ASCII text: each word becomes the longest pieces that the vocabulary has. */
static int tokenize(const char *text, int64_t *ids) {
    int count = 0;
    ids[count++] = START;
    while (*text) {
        int length = 0;
        while (isalnum((unsigned char)text[length])) length++;
        if (!length && isspace((unsigned char)*text)) {
            text++;
            continue;
        }
        length += !length; /* Punctuation is a word of its own. */
        for (int at = 0, taken; at < length && count < MOST_TOKENS - 1; at += taken) {
            int id;
            for (taken = length - at; (id = find_piece(text + at, taken, at)) < 0 && taken > 1;)
                taken--;
            ids[count++] = id < 0 ? UNKNOWN : id;
        }
        text += length;
    }
    ids[count++] = END;
    return count;
}

/* The mean over the tokens, scaled to length 1. */
static void print_embedding(const kiln_tensor *hidden) {
    int64_t tokens = hidden->shape[1], width = hidden->shape[2];
    float *values = hidden->data, squares = 0;
    for (int64_t n = width; n < tokens * width; n++) values[n % width] += values[n];
    for (int64_t n = 0; n < width; n++) squares += values[n] * values[n];
    for (int64_t n = 0; n < width; n++) printf("%.6f ", values[n] / sqrtf(squares));
    printf("\n");
}

int main(int argc, char **argv) {
    if (argc != 3) return fprintf(stderr, "usage: embed FOLDER SENTENCE\n"), 2;
    char path[4096];
    snprintf(path, sizeof path, "%s/vocab.txt", argv[1]);
    if (!read_vocabulary(path)) return fprintf(stderr, "cannot read %s\n", path), 1;

    int64_t ids[MOST_TOKENS], mask[MOST_TOKENS], types[MOST_TOKENS] = {0};
    int64_t shape[] = {1, tokenize(argv[2], ids)};
    for (int n = 0; n < shape[1]; n++) mask[n] = 1;
    kiln_tensor inputs[] = {
        {"input_ids", KILN_INT64, 2, shape, ids},
        {"attention_mask", KILN_INT64, 2, shape, mask},
        {"token_type_ids", KILN_INT64, 2, shape, types},
    };

    kiln_model *model = NULL;
    kiln_result *result = NULL;
    snprintf(path, sizeof path, "%s/minilm.weights", argv[1]);
    int status = kiln_open(path, 0, &model);
    if (status == KILN_OK) status = kiln_run(model, inputs, 3, &result);
    if (status == KILN_OK)
        print_embedding(kiln_outputs(result, NULL));
    else
        fprintf(stderr, "error: %s\n", kiln_error());
    kiln_release(result);
    kiln_close(model);
    return status != KILN_OK;
}
