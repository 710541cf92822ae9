#include "core/arch/matches.h"

#include <pthread.h>
#include <stdlib.h>

#include "core/arch/trie.h"
#include "core/base/util.h"

/* Letters of the trie, besides those of names. */
enum { SEPARATOR = '.', NUMBER = '#', END = '$' };
enum { LOOK_AHEAD = 12 }; /* tensors */
enum { MAX_WORDS = 32 };  /* more than any pattern has */

/* A node's value starts a list of the clues that end there. */
typedef struct link {
    uint16_t next;
    uint8_t rule, clue;
} link;

static td_trie_node nodes[12 * 1024];
static link links[1024];
static size_t link_count;
static pthread_once_t trie_filled = PTHREAD_ONCE_INIT;

static size_t respell(char *text, size_t length)
{
    for (size_t i = 0; i < length; i++)
        if (text[i] == '_')
            text[i] = SEPARATOR;
    if (text[length - 1] == '*')
        return length - 1;
    text[length] = SEPARATOR;
    text[length + 1] = END;
    return length + 2;
}

static void add_link(td_trie_node *node, size_t row)
{
    if (++link_count == TD_COUNT(links))
        abort(); /* the rules are constants, so the first test that runs finds this */
    links[link_count] =
        (link){node->value, (uint8_t)(row / TD_MAX_CLUES), (uint8_t)(row % TD_MAX_CLUES)};
    node->value = (uint16_t)link_count;
}

static void fill_trie(void)
{
    td_trie trie = {nodes, TD_COUNT(nodes), 0};
    for (size_t rule = 0; rule < td_rule_count; rule++)
        for (size_t clue = 0; clue < TD_MAX_CLUES && td_rules[rule].clues[clue].pattern; clue++)
            td_trie_add(&trie, td_rules[rule].clues[clue].pattern, respell, add_link,
                        rule * TD_MAX_CLUES + clue);
}

typedef enum agreement { DIFFERS, UNKNOWN, AGREES } agreement;

static agreement compare_size(const uint32_t allowed[TD_MAX_SIZES], uint64_t size)
{
    if (!allowed[0])
        return AGREES;
    if (!size)
        return UNKNOWN;
    for (size_t i = 0; i < TD_MAX_SIZES; i++)
        if (allowed[i] == size)
            return AGREES;
    return DIFFERS;
}

static void record_match(td_rule_matches *matches, link at, const td_module *module, size_t first,
                         uint32_t block)
{
    const td_clue *clue = &td_rules[at.rule].clues[at.clue];
    td_clue_match *seen = &matches->clues[at.rule][at.clue];
    if (block < clue->from_block || (block && clue->in_first_block) ||
        (clue->spelling &&
         !memmem(module->name.data, module->name.length, clue->spelling, strlen(clue->spelling))))
        return;
    agreement shape =
        (agreement)td_min(compare_size(clue->out, module->out), compare_size(clue->in, module->in));
    if (shape == DIFFERS) {
        seen->shape_differs = true;
        return;
    }
    if (!seen->tensors || (shape == AGREES && !seen->shape_agrees)) {
        seen->example = (uint32_t)first;
        seen->shape_agrees = shape == AGREES;
    }
    seen->tensors += (uint32_t)module->tensors;
    seen->last_block = (uint32_t)td_max(seen->last_block, block);
}

static bool is_separator(char letter)
{
    return letter == '.' || letter == '_';
}

/* The length of the word at the start of the text if it is a block's number, else 0. */
static size_t read_number(uint32_t *number, const char *text, size_t length)
{
    enum { MAX_DIGITS = 6 };
    uint32_t value = 0;
    size_t digits = 0;
    for (; digits < td_min(length, MAX_DIGITS) && text[digits] >= '0' && text[digits] <= '9';
         digits++)
        value = value * 10 + (uint32_t)(text[digits] - '0');
    if (!digits || (digits < length && !is_separator(text[digits])))
        return 0;
    *number = value;
    return digits;
}

/* Where the walk of a name stood after one of its words. */
typedef struct step {
    uint32_t offset, block;
    uint16_t node;
} step;

/* Sorted names share most of their words, so each walk resumes where its name differs from the one
 * before. */
typedef struct walk {
    td_text name;
    step steps[MAX_WORDS]; /* the first is the root */
    size_t count;
} walk;

static size_t shared_length(td_text a, td_text b)
{
    size_t most = td_min(a.length, b.length), length = 0;
    while (length + 8 <= most && memcmp(a.data + length, b.data + length, 8) == 0)
        length += 8;
    while (length < most && a.data[length] == b.data[length])
        length++;
    return length;
}

/* Follows the next word and its separator, which the last word has too. Node 0 is a dead end. */
static step follow_word(step at, td_text name)
{
    size_t i = at.offset, node = at.node;
    size_t digits = read_number(&at.block, name.data + i, name.length - i);
    if (digits && !(node = td_trie_step(nodes, node, NUMBER)))
        return (step){0};
    for (i += digits; i < name.length && !is_separator(name.data[i]); i++) {
        node = td_trie_step(nodes, node, name.data[i]);
        if (!node || nodes[node].value) /* a pattern such as "<*" ends within a word */
            return (step){(uint32_t)name.length + 1, at.block, (uint16_t)node};
    }
    return (step){(uint32_t)i + 1, at.block, (uint16_t)td_trie_step(nodes, node, SEPARATOR)};
}

static void record_matches(td_rule_matches *matches, step at, const td_module *module, size_t first)
{
    for (size_t l = nodes[at.node].value; l; l = links[l].next)
        record_match(matches, links[l], module, first, at.block);
}

static void match(td_rule_matches *matches, walk *w, const td_module *module, size_t first)
{
    td_text name = td_strip_wrappers(module->name);
    size_t shared = shared_length(w->name, name);
    while (w->steps[w->count - 1].offset > shared)
        w->count--;
    w->name = name;

    step at = w->steps[w->count - 1];
    while (at.offset <= name.length && w->count < MAX_WORDS) {
        at = follow_word(at, name);
        if (!at.node)
            break;
        w->steps[w->count++] = at;
    }
    for (size_t i = 1; i < w->count; i++)
        record_matches(matches, w->steps[i], module, first);
    if (at.node && at.offset > name.length) {
        at.node = (uint16_t)td_trie_step(nodes, at.node, END);
        record_matches(matches, at, module, first);
    }
}

void td_match_rules(td_rule_matches *matches, const td_tensor *tensors, size_t count)
{
    pthread_once(&trie_filled, fill_trie);
    *matches = (td_rule_matches){.tensors = tensors, .tensor_count = count};
    walk w = {.count = 1};
    td_module module;
    for (size_t first = 0; first < count; first += module.tensors) {
        /* Names and shapes lie in the file's order, so the sorted table jumps about in memory. */
        const td_tensor *ahead = &tensors[td_min(first + LOOK_AHEAD, count - 1)];
        __builtin_prefetch(ahead->name);
        __builtin_prefetch(ahead->name + ahead->name_length);
        __builtin_prefetch(ahead->shape);
        td_module_read(&module, tensors + first, tensors + count);
        if (module.form && (!matches->deltas++ || module.out))
            matches->delta_form = module.form;
        matches->matrices += !module.form && (module.out || module.elements);
        match(matches, &w, &module, first);
    }
}

static bool holds(td_test test, const td_clue_match *seen, size_t tensor_count)
{
    switch (test) {
    case TD_HAS:
        return seen->shape_agrees || (seen->tensors && !seen->shape_differs);
    case TD_SHAPED:
        return seen->shape_agrees;
    case TD_NO:
        return !seen->tensors;
    case TD_MOSTLY:
        return seen->tensors && (uint64_t)seen->tensors * 4 >= (uint64_t)tensor_count * 3;
    default:
        return true;
    }
}

bool td_rule_holds(const td_rule_matches *matches, size_t rule)
{
    const td_clue *clues = td_rules[rule].clues;
    for (size_t i = 0; i < TD_MAX_CLUES && clues[i].pattern; i++)
        if (!holds(clues[i].test, &matches->clues[rule][i], matches->tensor_count))
            return false;
    return true;
}

bool td_clue_example(td_module *module, const td_rule_matches *matches, size_t rule, size_t clue)
{
    const td_clue_match *seen = &matches->clues[rule][clue];
    if (seen->tensors)
        td_module_read(module, matches->tensors + seen->example,
                       matches->tensors + matches->tensor_count);
    return seen->tensors;
}
