// Package standby tests hosted members on real processes: how they form a
// cluster, take a dead voter's seat, and come back.
package standby
