package api

import (
	"context"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/coreos/go-semver/semver"
	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/version"
)

func answering(release semver.Version) func(context.Context) (*semver.Version, error) {
	return func(context.Context) (*semver.Version, error) { return &release, nil }
}

func frozen(ctx context.Context) (*semver.Version, error) {
	<-ctx.Done()
	return nil, ctx.Err()
}

func TestTheReleaseIsAskedForAgainOnlyWhenItIsOld(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var c releaseCache
		c.refresh(answering(version.V3_5))
		c.refresh(answering(version.V3_6))
		require.Equal(t, &version.V3_5, c.known.Load())
		time.Sleep(releaseLifetime)
		c.refresh(answering(version.V3_6))
		require.Equal(t, &version.V3_6, c.known.Load())
	})
}

func TestAFrozenEtcdDelaysOneCallBrieflyAndKeepsItsRelease(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var c releaseCache
		c.refresh(answering(version.V3_5))
		time.Sleep(releaseLifetime)

		start := time.Now()
		var asker sync.WaitGroup
		asker.Go(func() { c.refresh(frozen) })
		synctest.Wait()
		c.refresh(frozen)
		require.Zero(t, time.Since(start), "a call that comes during the question")
		asker.Wait()
		c.refresh(frozen)
		require.Equal(t, releaseWait, time.Since(start))
		require.Equal(t, &version.V3_5, c.known.Load())
	})
}
