package mirror

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func second(n float64) time.Time { return time.Unix(0, int64(n*float64(time.Second))) }

func TestLagIsTheAgeOfTheOldestMissingWrite(t *testing.T) {
	for name, c := range map[string]struct {
		readings []reading
		reached  int64
		now, lag float64
	}{
		"before any reading":        {now: 9},
		"current":                   {[]reading{{second(1), 10}, {second(2), 20}}, 20, 2.9, 0},
		"ahead of the last reading": {[]reading{{second(1), 10}}, 15, 1.5, 0},
		"one write, just made":      {[]reading{{second(1), 10}, {second(2), 11}}, 10, 2, 0},
		"after a long stop":         {[]reading{{second(1), 0}, {second(31), 30_000}}, 999, 31, 29},
		"halfway back":              {[]reading{{second(1), 0}, {second(31), 30_000}, {second(32), 31_000}}, 14_999, 32, 16},
		"stuck after a quiet time":  {[]reading{{second(1), 5}, {second(60), 5}, {second(61), 6}, {second(70), 6}}, 5, 70, 9},
		"with no word from etcd":    {[]reading{{second(1), 10}}, 10, 31, 29},
		"while seeding":             {[]reading{{second(1), 10}}, 0, 4, 3},
	} {
		var meter lagMeter
		meter.reached.Store(c.reached)
		for _, r := range c.readings {
			meter.note(r)
		}
		require.InDelta(t, c.lag, meter.lag(second(c.now)).Seconds(), 0.001, name)
	}
}

func TestALagMeterIsBoundedAndKeepsItsOldestReading(t *testing.T) {
	var meter lagMeter
	meter.reached.Store(1)
	for n := range int64(10 * maxReadings) {
		meter.note(reading{second(float64(n)), 1 + n})
	}
	require.Len(t, meter.readings, maxReadings)
	require.Equal(t, 20_000*time.Second, meter.lag(second(20_001)))
	meter.reached.Store(10 * maxReadings)
	require.Zero(t, meter.lag(second(10*maxReadings)))
}

func TestAReplayIsLostOnlyIfSeedingWouldBeQuicker(t *testing.T) {
	c := replay{began: second(0), backlog: 100_000, seedTime: 10 * time.Second}
	require.False(t, c.lost(second(4), 200_000), "it has not had its time")
	require.True(t, c.lost(second(5), 110_000), "it is losing ground")
	require.True(t, c.lost(second(5), 70_000), "it needs 11.7 s more")
	require.False(t, c.lost(second(5), 60_000), "it needs 7.5 s more")
}
