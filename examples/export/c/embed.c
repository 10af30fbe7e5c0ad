/* Print the embedding of a sentence: embed FOLDER SENTENCE, or embed FOLDER --ids ID...
 *
 * C has no Unicode library, so the sentence must be ASCII. Give any other as a tokenizer's ids.
 */
#include <ctype.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "minilm.h"

enum { UNKNOWN = 100, START = 101, END = 102, VOCABULARY = 30522 };
enum { MOST_TOKENS = 512, LONGEST_PIECE = 64, LONGEST_WORD = 100 };

static const char *const special_tokens[] = {"[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", NULL};
static char vocabulary[VOCABULARY][LONGEST_PIECE];
static int64_t ids[MOST_TOKENS], id_count;

static void refuse(const char *why) {
    fprintf(stderr, "error: %s\n", why);
    exit(1);
}

static void read_vocabulary(const char *path) {
    FILE *file = fopen(path, "r");
    int count = 0;
    while (file && count < VOCABULARY && fscanf(file, "%63s", vocabulary[count]) == 1) count++;
    if (count < VOCABULARY) refuse("cannot read vocab.txt in that folder");
    fclose(file);
}

static void add_id(int64_t id) {
    if (id_count == MOST_TOKENS) refuse("the model takes at most 512 tokens");
    ids[id_count++] = id;
}

static int find_piece(const char *text, int length, int continues_word) {
    char piece[LONGEST_WORD + 3];
    snprintf(piece, sizeof piece, "%s%.*s", continues_word ? "##" : "", length, text);
    for (int id = 0; id < VOCABULARY; id++)
        if (!strcmp(vocabulary[id], piece)) return id;
    return -1;
}

/* WordPiece: the longest pieces that the vocabulary has. It has every ASCII letter and digit. */
static void add_word(const char *word, int length) {
    if (length > LONGEST_WORD) add_id(UNKNOWN);
    for (int at = 0, taken, id; at < length && length <= LONGEST_WORD; at += taken) {
        for (taken = length - at; (id = find_piece(word + at, taken, at)) < 0 && taken > 1;) taken--;
        add_id(id < 0 ? UNKNOWN : id);
    }
}

/* The length of the special token or the punctuation mark that the text starts with. */
static int mark_length(const char *text) {
    for (const char *const *token = special_tokens; *token; token++)
        if (!strncmp(text, *token, strlen(*token))) return strlen(*token);
    return 1;
}

static void tokenize(const char *text) {
    char word[LONGEST_WORD];
    int length = 0;
    add_id(START);
    for (int step; *text; text += step) {
        unsigned char letter = *text;
        step = mark_length(text);
        if (letter > 127) refuse("this program tokenizes only ASCII. Give other text with --ids");
        if (isalnum(letter) && length++ < LONGEST_WORD) word[length - 1] = tolower(letter);
        if (ispunct(letter) || strchr(" \t\n\r", letter)) add_word(word, length), length = 0;
        if (ispunct(letter)) add_word(text, step);
    }
    add_word(word, length);
    add_id(END);
}

static void read_ids(char **texts) {
    for (char *end; *texts; texts++) {
        add_id(strtoll(*texts, &end, 10));
        if (end == *texts || *end || ids[id_count - 1] < 0) refuse("an id is a number, 0 or more");
    }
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
    char path[4096];
    if (argc > 3 && !strcmp(argv[2], "--ids")) {
        read_ids(argv + 3);
    } else if (argc == 3) {
        snprintf(path, sizeof path, "%s/vocab.txt", argv[1]);
        read_vocabulary(path);
        tokenize(argv[2]);
    } else {
        return fprintf(stderr, "usage: embed FOLDER SENTENCE, or embed FOLDER --ids ID...\n"), 2;
    }

    int64_t shape[] = {1, id_count}, mask[MOST_TOKENS], types[MOST_TOKENS] = {0};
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
