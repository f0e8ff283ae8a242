// Package faults tests, on real processes and under writes, that no failure,
// limit, reload or exit leaves a watch silently wrong.
package faults
