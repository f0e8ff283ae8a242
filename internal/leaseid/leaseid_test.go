package leaseid

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/pkg/v3/idutil"
)

func TestFormat1StaysAsItIs(t *testing.T) {
	require.Equal(t, Space(0x4cfc4e7500000000), SpaceOf("/tenants/blue/"))
}

func TestAnIDIsForeignOnlyToOtherNamespaces(t *testing.T) {
	blue, green := SpaceOf("/blue/"), SpaceOf("/green/")
	seen := map[int64]bool{}
	for range 10_000 {
		id := blue.Next()
		require.False(t, seen[id])
		seen[id] = true
		require.Equal(t, id, blue.Visible(id))
		require.Equal(t, id, Space(0).Visible(id))
		require.Equal(t, missing, green.Visible(id))
	}
	require.True(t, green.Foreign(blue.Random()))
	require.False(t, Marked(missing))
}

func TestEtcdChoosesNoMarkedID(t *testing.T) {
	for day := time.Date(2016, 1, 1, 0, 0, 0, 0, time.UTC); day.Year() < 2050; day = day.AddDate(0, 0, 1) {
		require.False(t, Marked(int64(idutil.NewGenerator(1, day).Next())), day)
	}
	require.True(t, Marked(int64(idutil.NewGenerator(1, time.Date(2015, 7, 10, 0, 0, 0, 0, time.UTC)).Next())))
}
