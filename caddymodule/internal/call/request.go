package call

import (
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/protobuf/proto"

	"github.com/caddyetcd/caddy-etcd/internal/account"
	"github.com/caddyetcd/caddy-etcd/internal/budget"
	"github.com/caddyetcd/caddy-etcd/internal/rpc"
)

// decodedPartSize is about what a comparison or a step of a transaction takes once it is decoded.
// On the wire it can be two bytes.
const decodedPartSize = 256

// A request is the one message of a call that is not Duplex.
type request struct {
	bytes []byte
	// outdated is set while bytes lacks a change to the call's Message.
	outdated bool
	// parts counts a transaction's comparisons and steps.
	parts int

	budget *budget.Budget
	// decoded covers the call's Message.
	decoded budget.Claim
}

// Receive reads the request, and learns without decoding it whether it writes.
func (c *Call) Receive() (err error) {
	c.request.bytes, err = c.Stream.RecvOnly()
	if err == nil && c.Is(pb.KV_Txn_FullMethodName) {
		c.request.parts, c.Writes = surveyTxn(c.request.bytes, 0)
	}
	return err
}

// Small reports whether the request is cheap to hold and to decode, even for a client that is refused.
func (c *Call) Small() bool {
	return len(c.request.bytes)+c.request.parts*decodedPartSize <= budget.Small
}

// Decode sets Message, with its keys in the call's namespace. It leaves that nil for an Opaque method,
// and for a name or password that is not UTF-8, which etcd takes before 3.7.
func (c *Call) Decode() error {
	if c.Message != nil || c.Method.Has(Opaque) {
		return nil
	}
	size := c.request.parts * decodedPartSize
	if int64(size) > max(c.request.budget.Limit(), budget.Small) {
		return rpctypes.ErrGRPCTooManyOps
	}
	if err := c.request.decoded.Resize(size); err != nil {
		return err
	}
	message := c.Method.Request.New().Interface()
	if err := rpc.Unmarshal(c.request.bytes, message); err != nil {
		if c.Method.Of("Auth") {
			return nil
		}
		return err
	}
	c.Message, c.Writes = message, !c.Method.Has(Harmless) || writes(message)
	if c.Namespace != "" {
		for t := range Touches(message) {
			t.moveInto(c.Namespace)
		}
		c.Changed()
	}
	return nil
}

func writes(req proto.Message) bool {
	if alarm, ok := req.(*pb.AlarmRequest); ok {
		return alarm.Action != pb.AlarmRequest_GET
	}
	for t := range Touches(req) {
		if t.Writes() {
			return true
		}
	}
	return false
}

// Changed has etcd get Message, and not the caller's own bytes.
func (c *Call) Changed() { c.request.outdated = c.Message != nil }

// Encode returns the request for etcd. Message then loses the values of a large one, of which
// decoding has made a second copy.
func (c *Call) Encode() ([]byte, error) {
	if c.request.outdated {
		encoded, err := proto.Marshal(c.Message)
		if err != nil {
			return nil, err
		}
		c.request.bytes, c.request.outdated = encoded, false
	}
	if len(c.request.bytes) > budget.Small {
		for t := range Touches(c.Message) {
			if t.value != nil {
				*t.value = nil
			}
		}
	}
	return c.request.bytes, nil
}

// LoginUser is the user that an Authenticate call claims to be. It is read from the bytes, as it need
// not be UTF-8.
func (c *Call) LoginUser() string { return loginName(c.request.bytes) }

// LoginName is that user's name as a client.
func (c *Call) LoginName() account.Name { return account.NameOf(account.User, c.LoginUser()) }
