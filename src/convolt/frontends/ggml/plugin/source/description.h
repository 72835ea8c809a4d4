// Describes a graph to the worker, in shared memory. There is one description, guarded by `conversation`.
#pragma once

#include "protocol.h"

// These fill a request but for its kind, and return why they could not, or NULL.
const char *describe_graph(const Graph *, Request *);
const char *describe_node(const Tensor *, Request *);

// The nodes of the description, in order.
Tensor **described_nodes(void);
// Fills the results with NaN, so that a program that overlooks a failure does not read an earlier answer.
void spoil_results(void);
