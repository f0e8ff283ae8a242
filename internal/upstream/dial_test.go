package upstream

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestAMemberListCannotSendThePasswordAstray(t *testing.T) {
	given := Endpoint{Network: "tcp", Address: "a.test:2379", TLS: true}
	listed := Endpoint{Network: "tcp", Address: "b.test:2379", TLS: true}
	cfg := Config{Endpoints: []Endpoint{given}}
	require.True(t, cfg.mayLogIn(given))
	require.False(t, cfg.mayLogIn(listed), "member_sync is off")

	cfg.MemberSync = DefaultMemberSync
	require.True(t, cfg.mayLogIn(listed))
	listed.TLS = false
	require.False(t, cfg.mayLogIn(listed), "it is off TLS")
}
