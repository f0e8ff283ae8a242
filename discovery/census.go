package discovery

import (
	"context"
	"errors"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
)

// recountInterval bounds how long a restore, or a tool that writes many tokens in one
// transaction, can make a tally wrong.
const recountInterval = time.Minute

// A census keeps the tokens within a limit without counting them for each mint.
//
// Counting takes time in proportion to the tokens, and other proxies mint too. But every
// mint is a revision of its own. So if n tokens were alive at revision r, at most n+k are
// at r+k, whoever wrote in between. A new token stays if that bound, at the token's own
// revision, is within the limit. Only if it is not are the tokens counted, and at that same
// revision, so that of several mints that race for the last place the first one keeps it.
type census struct {
	// read is linearizable.
	read func(context.Context, *pb.RangeRequest) (*pb.RangeResponse, error)

	mu     sync.Mutex
	latest tally
}

// A tally bounds the tokens that are alive at a revision.
type tally struct {
	rev, atMost int64
	// counted is the time of the count that the bound started from, and exact says that
	// nothing has been added to it.
	counted time.Time
	exact   bool
}

// before returns a tally for a mint to start from. One that reaches limit is exact.
func (c *census) before(ctx context.Context, now time.Time, limit int64) (tally, error) {
	c.mu.Lock()
	known := c.latest
	c.mu.Unlock()
	hasRoom := known.atMost < limit && now.Sub(known.counted) < recountInterval
	// Tokens expire on whole seconds.
	stillExact := known.exact && now.Unix() == known.counted.Unix()
	if hasRoom || stillExact {
		return known, nil
	}
	return c.count(ctx, now, 0)
}

// after returns a tally that includes the token written at rev. One over limit is exact.
func (c *census) after(ctx context.Context, now time.Time, limit int64, before tally, rev int64) (tally, error) {
	bound := tally{rev: rev, atMost: before.atMost + rev - before.rev, counted: before.counted}
	// A revision that has not gone up is from a cluster that was restored.
	if rev > before.rev && bound.atMost <= limit {
		c.note(bound)
		return bound, nil
	}
	exact, err := c.count(ctx, now, rev)
	if errors.Is(err, rpctypes.ErrGRPCCompacted) {
		return c.count(ctx, now, 0)
	}
	return exact, err
}

// count counts at rev, or at the present revision for 0.
func (c *census) count(ctx context.Context, now time.Time, rev int64) (tally, error) {
	firstAlive, end := expiryKey(now.Add(time.Second), ""), clientv3.GetPrefixRangeEnd(expiryPrefix)
	resp, err := c.read(ctx, &pb.RangeRequest{Key: []byte(firstAlive), RangeEnd: []byte(end), Revision: rev, CountOnly: true})
	if err != nil {
		return tally{}, err
	}
	if rev == 0 {
		rev = resp.Header.GetRevision()
	}
	exact := tally{rev: rev, atMost: resp.Count, counted: now, exact: true}
	c.note(exact)
	return exact, nil
}

// note keeps the tally that has the later count, or else the later revision.
func (c *census) note(t tally) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if order := t.counted.Compare(c.latest.counted); order > 0 || order == 0 && t.rev > c.latest.rev {
		c.latest = t
	}
}
