package main

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestTheChartShowsAGainOverACappedPeerOnlyIfItIsALowerBound(t *testing.T) {
	figures := map[peer]figure{proxy: {Value: 10}, etcd: {Value: 5, Partial: true}}

	cost, drawn := row{measure{Grows: true, Target: atMost(1, etcd)}, figures}.barRun()
	require.True(t, drawn)
	require.Equal(t, barRun{gain: 0.5, goal: 1, atLeast: true, verdict: unknown}, cost)

	_, drawn = row{measure{Grows: true, Target: atLeast(1, etcd)}, figures}.barRun()
	require.False(t, drawn)
}
