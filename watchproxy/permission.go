package watchproxy

import (
	"bytes"
	"context"
	"time"

	"github.com/caddyetcd/caddy-etcd/internal/authz"
	"github.com/caddyetcd/caddy-etcd/internal/contain"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
	"github.com/caddyetcd/caddy-etcd/watchproxy/internal/hub"
	"github.com/caddyetcd/caddy-etcd/watchproxy/internal/wire"
)

const (
	// maxInquiries and maxInquiryBytes bound the creates of one stream that wait for etcd together.
	maxInquiries    = 64
	maxInquiryBytes = 64 << 10
)

// inquiries are the creates of a stream about which etcd is being asked, all at once. They are
// carried out in their order.
type inquiries struct {
	// ctx is not the call's, which would keep memory for having had children.
	ctx     context.Context
	cancel  context.CancelFunc
	waiting []inquiry
	size    int
}

type inquiry struct {
	create  wire.Create
	verdict chan error
}

// inquire starts to ask whether the caller may watch req's range, and reports whether there is
// room for more. The question is newer than the request, so its answer is final.
func (c *watchCall) inquire(req wire.Create, arrived time.Time) (room bool) {
	if c.inquiries == nil {
		c.inquiries = new(inquiries)
		c.inquiries.ctx, c.inquiries.cancel = context.WithCancel(context.Background())
	}
	all := c.inquiries
	req.Key, req.End = bytes.Clone(req.Key), bytes.Clone(req.End)
	verdict := make(chan error, 1)
	contain.Warm(func() {
		verdict <- contain.Do(func() error { return c.auth.Check(all.ctx, c.who, req.Key, req.End, arrived) })
	})
	all.waiting, all.size = append(all.waiting, inquiry{req, verdict}), all.size+len(req.Key)+len(req.End)
	return len(all.waiting) < maxInquiries && all.size < maxInquiryBytes
}

// settleInquiries waits for each verdict, and creates or refuses its watch.
func (c *watchCall) settleInquiries() error {
	if c.inquiries == nil {
		return nil
	}
	defer c.dropInquiries()
	ctx := c.call.Context()
	c.stream.Flush()
	for _, q := range c.inquiries.waiting {
		var err error
		select {
		case err = <-q.verdict:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
		if upstream.Denied(err) {
			err = c.stream.Refuse(ctx, authz.Refusal(err).Error(), hub.ReasonDenied)
		} else if err == nil {
			_, _, err = c.stream.Create(ctx, &q.create)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (c *watchCall) dropInquiries() {
	if c.inquiries != nil {
		c.inquiries.cancel()
		c.inquiries = nil
	}
}
