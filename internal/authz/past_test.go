package authz

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestARefusalWithdrawsTheGrantsThatHoldItsRangeAndOldOnesDoNotCount(t *testing.T) {
	r, now := new(reader), time.Now()
	for _, s := range []span{{"a/", "a0"}, {"a/other", ""}, {"b", ""}} {
		r.addExact(s, &grant{span: s, expires: now})
	}
	wide := prefixGrant("a")
	wide.expires = now
	r.addPrefix(wide)
	allowed := func(key, end string) bool { return r.allowed([]byte(key), []byte(end), now.Add(-time.Second)) }
	require.True(t, allowed("a/k", ""))

	r.withdraw(span{"a/k", ""}, false)
	require.Equal(t, []bool{false, false, true, true}, []bool{allowed("a/k", ""), allowed("a/", "a0"), allowed("a/other", ""), allowed("b", "")})
	require.False(t, r.allowed([]byte("b"), nil, now.Add(time.Second)))
	r.withdraw(span{"c", ""}, true)
	require.False(t, allowed("b", ""))
}
